"""Which of a project's tests a change can reach, as far as their source shows.

A test file, its `conftest.py` files and the helpers that they import are taken as one namespace. A statement
there is reached if it names something that is, and a test asks for a fixture by naming it. The unit is a
top-level function or class, with all of its parameter sets.
"""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from pathlib import Path

from harness.changes.files import is_test
from harness.changes.impact import Impact, imports_any
from harness.changes.side_effects import root_name
from harness.changes.source_index import parse_text
from harness.changes.statements import last_name
from harness.changes.top_level import TopLevelStatement, statements_of
from harness.programs.checkout_code import CheckoutCode
from harness.programs.edits import FileEdit
from harness.programs.lookups import looks_up

_RUNS_PROGRAMS = frozenset({
    "create_subprocess_exec", "create_subprocess_shell", "execv", "popen", "pytester", "runpy",
    "spec_from_file_location", "subprocess", "system", "testdir",
})  # fmt: skip
_RUNS_ELSEWHERE = frozenset({
    "ProcessPoolExecutor", "Process", "Thread", "ThreadPoolExecutor", "fork", "multiprocessing", "spawn",
    "start_processes",
})  # fmt: skip
"""They run the test's own code, but where no trace of it is taken."""
_FINDS_FILES = frozenset({
    "__doc__", "doctest", "getdoc", "getsource", "getsourcelines", "glob", "iglob", "iterdir", "listdir",
    "rglob", "scandir", "walk",
})  # fmt: skip
"""They get at files, or at a module's text, that the test does not name."""
_READS_FILES = _FINDS_FILES | {
    "exists", "from_pretrained", "fromfile", "is_file", "isfile", "load", "load_file", "loadtxt", "open",
    "read_bytes", "read_csv", "read_text",
}  # fmt: skip
_RUN_FOR_EVERY_TEST = ("pytest_", "pytestmark", "collect_ignore", "setup", "teardown", "setUp", "tearDown")
"""The starts of names that pytest itself looks for."""


class Reachability(IntEnum):
    NONE = 0
    UNKNOWN = 1
    """It looks names up at run time, or uses a library that may call the package. A trace can tell."""
    POSSIBLE = 2
    """It starts processes or reads files."""
    DIRECT = 3
    """It names something that the change affects, or was itself edited."""


def reach_of_tests(
    code: CheckoutCode, impact: Impact | None, edits: Sequence[FileEdit]
) -> dict[Path, dict[str, Reachability]]:
    """For each test file, its top-level functions and classes."""
    edited = {each.path for each in edits if each.is_python and not each.is_prose}
    reaches_all = impact is None or any(
        each.reconfigures_pytest or _affects_other_tests(each, code) for each in edits
    )
    # Data may be found in any way, such as by a test's name.
    folders = {
        each.path.parent for each in edits if not (each.is_python or each.is_prose) and is_test(each.name)
    }
    folders = {_folder_with_tests(each, code.test_files) for each in folders}
    folders |= {
        each.parent for each in edited if each.name in ("conftest.py", "__init__.py") and not each.exists()
    }
    found = {}
    for file in code.test_files:
        names = [name for each in code.source(file).statements if each.is_definition for name in each.binds]
        is_edited = not (edited.isdisjoint(code.dependencies(file)) and folders.isdisjoint(file.parents))
        if impact is None or reaches_all or is_edited:
            found[file] = dict.fromkeys(names, Reachability.DIRECT)
        else:
            reached = _Namespace(code, file, impact, edits).reached()
            found[file] = {name: reached.get(name, Reachability.NONE) for name in names}
    return found


def _folder_with_tests(folder: Path, files: Collection[Path]) -> Path:
    tests = [each for each in files if is_test(each.name)]
    holding = (each for each in (folder, *folder.parents) if any(test.is_relative_to(each) for test in tests))
    return next(holding, folder)


def _affects_other_tests(edit: FileEdit, code: CheckoutCode) -> bool:
    """All test files are imported into one process, so what one does at import holds for the others."""
    if not edit.is_python or edit.is_prose or code.is_in_package(edit.path):
        return False
    if not is_test(edit.name) and not any(edit.path in code.dependencies(each) for each in code.test_files):
        return False
    with contextlib.suppress(RecursionError, ValueError):
        trees = (parse_text(text or b"") for text in (edit.before, edit.after))
        versions = (statements_of("", tree.body if tree else []) for tree in trees)
        before, after = ([each.code for each in side if _is_global(each)] for side in versions)
        return before != after
    return True


def _is_global(statement: TopLevelStatement) -> bool:
    is_skip = (
        isinstance(statement.node, ast.Expr)
        and root_name(getattr(statement.node.value, "func", statement.node)) == "pytest"
    )
    is_hook = any(name.startswith("pytest_") for name in statement.binds)
    return is_hook or (statement.is_effect and not statement.is_definition and not is_skip)


class _Namespace:
    def __init__(self, code: CheckoutCode, file: Path, impact: Impact, edits: Sequence[FileEdit]) -> None:
        self._code = code
        self._file = file.as_posix()
        self._impact = impact
        self._edits = edits
        sources = [code.source(each) for each in code.dependencies(file)]
        self._words = frozenset().union(*(each.words for each in sources))
        self._statements = [each for source in sources for each in source.statements]

    def reached(self) -> dict[str, Reachability]:
        levels = [(Reachability.POSSIBLE, self._outside_the_process())]
        if self._impact.changes_code:
            unknown, untraceable = self._unknown()
            levels += [
                (Reachability.UNKNOWN, unknown),
                (Reachability.POSSIBLE, untraceable),
                (Reachability.DIRECT, self._direct()),
            ]
        own = [each for each in self._statements if each.file == self._file]
        found: dict[str, Reachability] = {}
        for level, statements in sorted(levels, key=lambda each: each[0]):
            statements = self._spread(statements, through_state=True)
            is_for_all = any(map(_runs_for_every_test, statements))
            found |= {name: level for each in own if is_for_all or each in statements for name in each.binds}
        return found

    def _direct(self) -> set[TopLevelStatement]:
        found = self._naming(self._impact.names_in(self._words))
        if self._impact.fragile_modules:
            found.update(
                each
                for each in self._statements
                if (each.is_tried or not each.alias) and imports_any(each, self._impact.fragile_modules)
            )
        return found

    def _unknown(self) -> tuple[set[TopLevelStatement], set[TopLevelStatement]]:
        """The statements that a trace can answer for, and those that it cannot."""
        code = self._code
        imports = [each for each in self._statements if each.imports]
        own = [
            each
            for each in imports
            if any(named.library == code.top or named.level for named in each.imports)
        ]
        aliases = [node for each in own for node in each.nodes if isinstance(node, ast.alias)]
        imported = {each.asname or each.name.partition(".")[0] for each in aliases}
        modules = self._impact.modules.union(
            each.asname
            for each in aliases
            if each.asname and each.name.rpartition(".")[2] in self._impact.modules
        )
        lookups = {each for each in self._statements if looks_up(each, code.top, imported, modules)}
        libraries = {
            each
            for each in imports
            for named in each.imports
            if named.library in self._impact.libraries or code.may_call_package(Path(each.file), named)
        }
        lookups = self._spread(lookups)
        unknown = lookups | self._spread(libraries)
        # What is computed once shows in the trace of one test at most.
        untraceable = {each for each in unknown if _is_shared(each)}
        untraceable |= {each for each in lookups if not (each.is_definition and self._impact.shows_in_traces)}
        return unknown, untraceable

    def _outside_the_process(self) -> set[TopLevelStatement]:
        if not (self._edits or self._impact.changes_code):
            return set()
        found = self._naming(_RUNS_PROGRAMS)
        readers = {each for each in self._naming(_READS_FILES) if _reads_files(each)}
        if self._impact.changes_code:
            found |= self._naming(_RUNS_ELSEWHERE)
        others = [each for each in self._edits if not each.is_prose]
        if others or self._impact.changes_code:  # A path may also be handed to a library, or to the package.
            return found | readers | self._naming_files([each for each in others if not each.is_python])
        if readers:
            finding = self._naming(
                _FINDS_FILES | {"__file__"} if any(each.is_python for each in self._edits) else _FINDS_FILES
            )
            found |= self._spread(readers) & self._spread(finding | self._naming_files(self._edits))
        return found

    def _naming(self, names: frozenset[str]) -> set[TopLevelStatement]:
        likely = (
            each
            for each in self._statements
            if not names.isdisjoint(self._code.source(Path(each.file)).words)
        )
        return {
            each
            for each in likely
            if each.mentions & names or (each.alias and each.binds & names) or _imports_from(each, names)
        }

    def _naming_files(self, edits: Sequence[FileEdit]) -> set[TopLevelStatement]:
        """By a file's name, its ending or one of its folders."""
        parts = {part for each in edits for part in (*each.name.split("/"), each.path.stem, each.path.suffix)}
        parts -= {"", self._code.top}
        return {
            each
            for each in (self._statements if parts else ())
            if any(not parts.isdisjoint(text.replace("*", "/").split("/")) for text in each.strings)
        }

    def _spread(
        self, start: Iterable[TopLevelStatement], through_state: bool = False
    ) -> set[TopLevelStatement]:
        """With `through_state`, also to the tests of this file that share an object with a reached one."""
        found = list(start)
        if not found:
            return set()
        users = defaultdict(list)
        for each in self._statements:
            for name in _uses(each):
                users[name].append(each)
        state = [each for each in self._statements if through_state and not each.alias]
        seen = set(found)
        for statement in found:
            more = [user for name in _offers(statement) for user in users[name]]
            if statement.is_definition and statement.file == self._file:
                uses = _uses(statement)
                shared = (each for each in state if not uses.isdisjoint(each.binds))
                more += [each for each in shared if each.binds & statement.writes or self._holds_state(each)]
            found += set(more) - seen
            seen.update(more)
        return seen

    def _holds_state(self, statement: TopLevelStatement) -> bool:
        if statement.is_definition:
            return _is_shared(statement)
        value = getattr(statement.node, "value", None)
        is_empty = isinstance(value, ast.List | ast.Dict) and not any(
            isinstance(each, ast.expr) for each in ast.iter_child_nodes(value)
        )
        is_made = bool(statement.calls) and not {"pytest", "mark"} <= statement.mentions
        return statement.file == self._file and (is_empty or is_made)


def _imports_from(statement: TopLevelStatement, modules: Collection[str]) -> bool:
    """As `from subprocess import run` does, which never mentions `subprocess` again."""
    return any(
        each.library in modules and each.library in _RUNS_PROGRAMS | _RUNS_ELSEWHERE
        for each in statement.imports
    )


def _reads_files(statement: TopLevelStatement) -> bool:
    """A kernel's `tl.load` does not."""
    loads = (each for each in statement.nodes if isinstance(each, ast.Attribute) and each.attr == "load")
    has_others = bool(statement.mentions & _READS_FILES - {"load"}) or statement.alias is not None
    return has_others or any(root_name(each) != "tl" for each in loads)


def _uses(statement: TopLevelStatement) -> frozenset[str]:
    return statement.mentions | statement.parameters


def _fixture_options(statement: TopLevelStatement) -> dict[str | None, object]:
    decorators = getattr(statement.node, "decorator_list", ())
    calls = (each for each in decorators if isinstance(each, ast.Call) and last_name(each) == "fixture")
    return {each.arg: getattr(each.value, "value", "unknown") for call in calls for each in call.keywords}


def _offers(statement: TopLevelStatement) -> set[str]:
    return {*statement.binds, str(_fixture_options(statement).get("name", ""))} - {""}


def _is_shared(statement: TopLevelStatement) -> bool:
    """Whether what it returns is kept from one test to the next."""
    is_cached = any("cache" in last_name(each) for each in getattr(statement.node, "decorator_list", ()))
    return is_cached or _fixture_options(statement).get("scope", "function") != "function"


def _runs_for_every_test(statement: TopLevelStatement) -> bool:
    if statement.alias:
        return statement.is_star_import
    is_found_by_name = any(name.startswith(_RUN_FOR_EVERY_TEST) for name in statement.binds)
    is_effect = statement.is_effect and not statement.is_definition
    return is_effect or is_found_by_name or bool(_fixture_options(statement).get("autouse"))
