"""Which functions and classes a change can reach, read from the source of both releases.

A changed top-level statement reaches every statement that uses one of its names, and so on. A definition's
name is matched across the whole package, whatever module it is in. That errs towards "reached", which costs
time and never a finding. Where names cannot show the way, as with a data file or a registry, there is no
answer.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from harness.changes.cpp.diff import CppDiff as CppDiff
from harness.changes.cpp.impact import CppImpact, reach_of
from harness.changes.files import differing_files, is_packaging, is_test, sets_version
from harness.changes.import_effects import PLAIN_LIBRARIES, ImportEffects
from harness.changes.source_index import (
    SourceFile,
    SourceIndex,
    module_files,
    parse_text,
    stem_of,
    top_of,
    tops_in_use,
)
from harness.changes.top_level import LOOKUP_WORDS, Import, TopLevelStatement
from harness.targets import native_sources
from harness.targets.extensions.recipe import SOURCES
from harness.targets.release import Release

_NEVER_READ = (".pyi", "py.typed")
_GENERATED_VERSION = "_version"
"""A build writes this module anew for each commit. Its names would lead to all that reads torch's version."""
_CACHING = {"cache", "cached_property", "lru_cache"}


@dataclass(frozen=True)
class Impact:
    changes_code: bool = False
    places: frozenset[tuple[str, str]] = frozenset()
    """The functions and classes, each with its file, whose running means that the change may be reached."""
    names: frozenset[str] = frozenset()
    """Those that may mean something else now, or behave differently."""
    imported_names: frozenset[tuple[str, str]] = frozenset()
    """Likewise, but only in one module, which imports them. Each comes after the last part of its name."""
    fragile_modules: frozenset[str] = frozenset()
    """The files whose import may now fail, though that of the package does not."""
    libraries: frozenset[str] = frozenset()
    """Other libraries that may have been handed reached code."""
    modules: frozenset[str] = frozenset()
    """The last part of the name of every module."""
    shows_in_traces: bool = True
    """Whether only the bodies of functions changed, so that a program that ran none of them is unaffected."""

    def misses(self, ran: Collection[str]) -> bool:
        """Whether none of these `file::function` changed, or uses anything that did, on any branch."""
        places = (name.rpartition("::") for name in ran)
        touched = any((file, function.split(".")[0]) in self.places for file, _, function in places)
        return not self.changes_code or (bool(ran) and not touched)

    def names_in(self, words: Collection[str]) -> frozenset[str]:
        """The reached names that a file with these words could get from the package."""
        return self.names.union(name for module, name in self.imported_names if module in words)


def analyse_impact(old: Release, new: Release) -> Impact | None:
    """None if the change could reach anything."""
    if (old.package, old.module, old.dependencies) != (new.package, new.module, new.dependencies):
        return None
    native = _native_reach(old, new)
    try:
        return _analyse(old, new, *native) if native else None
    except (RecursionError, ValueError):  # Code that is too deep to walk, or a number too long to print.
        return None


def names_by_distance(old: Release, new: Release) -> Iterator[frozenset[str]]:
    """The names that the change edits, then those that use them, and so on. This only orders work."""
    native = _native_reach(old, new)
    edited = [name for name, _, _ in differing_files(old, new)]
    after = _index(new, {})
    before = _index(old, {name: file for name, file in after.files.items() if name not in edited})
    change = _Change(before, after, edited, new.module, CppImpact())
    names = {name for each in change.statements if not each.alias for name in each.binds}
    names.update(native[0].names if native else ())
    seen: set[str] = set()
    while names:
        yield frozenset(names)
        seen |= names
        users = (each for name in names for each in after.using(name) if each.is_definition)
        names = {name for each in users for name in each.binds} - seen


def _native_reach(old: Release, new: Release) -> tuple[CppImpact, list[str]] | None:
    """With the files that it accounts for. None if other native code changed too."""
    before, after = (native_sources.of_release(each.root, each.files()) for each in (old, new))
    if before == after and not (new.root / SOURCES).is_dir():
        return CppImpact(), []
    diff = CppDiff(old, new)
    if not all(before.get(name) == after.get(name) or diff.covers(name) for name in before | after):
        return None
    reach = reach_of(diff)
    return (reach, diff.files) if reach else None


def _analyse(old: Release, new: Release, native: CppImpact, native_files: list[str]) -> Impact | None:
    differing = [
        name
        for name, _, _ in differing_files(old, new)
        if not is_packaging(name) and name not in native_files
    ]
    if not differing and not native.places:
        return Impact()
    after = _index(new, {})
    before = _index(old, {name: file for name, file in after.files.items() if name not in differing})
    if any(_may_be_read(name, new, after) for name in differing if not name.endswith(".py")):
        return None
    edited = [name for name in differing if name in before.files or name in after.files]
    if not all(
        parse_text(side.files[name].content)
        for side in (before, after)
        for name in edited
        if name in side.files
    ):
        return None
    change = _Change(before, after, edited, new.module, native)
    if not change.statements and not native.places and before.files.keys() == after.files.keys():
        return Impact()
    return change.impact() if change.can_be_followed() else None


def _index(release: Release, shared: dict[str, SourceFile]) -> SourceIndex:
    """The package's modules. Its tests are among them only if it imports them."""
    paths = release.files()
    tops = tops_in_use(release.module, {name: path for name, path in paths.items() if not is_test(name)})
    names = [name for name in paths if name.endswith(".py") and top_of(name) in tops]
    whole = SourceIndex(shared.get(name) or SourceFile(name, paths[name]) for name in names)
    words = {word for name in names for word in (stem_of(name), "tests", "test") if is_test(name)}
    importing = (each for word in words for each in whole.with_word(word) if not is_test(each.file))
    used = whole.loaded_with(file for each in importing for file in whole.files_of(each) if is_test(file))
    return SourceIndex(file for name, file in whole.files.items() if not is_test(name) or name in used)


def _may_be_read(name: str, release: Release, index: SourceIndex) -> bool:
    """For a file that is not Python. One beside the package counts if it is shipped, or the code names it."""
    if name.endswith(_NEVER_READ):
        return False
    if not is_test(name) and (
        top_of(name) in index.tops or release.version or ".so" in PurePosixPath(name).suffixes
    ):
        return True
    parts = set(name.split("/")) - index.tops - {"test", "tests"}
    likely = (file for file in index.files.values() if any(part.encode() in file.content for part in parts))
    strings = (text for file in likely for each in file.statements for text in each.strings)
    return any(not parts.isdisjoint(text.split("/")) for text in strings)


class _Change:
    def __init__(
        self, old: SourceIndex, new: SourceIndex, edited: Sequence[str], module: str, native: CppImpact
    ) -> None:
        self._native = native
        self._old = old
        self._new = new
        self._edited = edited
        self._entry = list(module_files("", Import(module.replace(".", "/"), 0)))
        self._effects = ImportEffects(new)
        self._removed: list[TopLevelStatement] = []
        self._added: list[TopLevelStatement] = []
        self._reshaped: set[TopLevelStatement] = set()
        """Those that differ in more than the bodies of their functions."""
        self._lost_names = set(native.names)
        """Those that no statement binds: a module that is no longer imported, an entry of `__all__`, a
        function of an extension."""
        for name in edited:
            before, after = [side.files[name].statements if name in side.files else [] for side in (old, new)]
            if stem_of(name) == _GENERATED_VERSION:
                before, after = (
                    [each for each in side if not _sets_version(each)] for side in (before, after)
                )
            removed, added = _differences(before, after, "code")
            self._removed += removed
            self._added += added
            self._reshaped.update(*_differences(before, after, "outline"))
        self.statements = [*self._removed, *self._added]

    def can_be_followed(self) -> bool:
        """Whether the edits show only through the names that they bind."""
        for index, statements in ((self._old, self._removed), (self._new, self._added)):
            effects = ImportEffects(index)
            for each in self._reshaped.intersection(statements):
                is_special = each.is_star_import or (each.is_definition and min(each.binds).startswith("__"))
                if effects.has_effect(each) or (is_special and self._is_in_both(each.file)):
                    return False
                if self._is_unfamiliar(index.library_of(each)):
                    return False
        if any(each.is_function and each.binds & {"__getattr__", "__dir__"} for each in self.statements):
            return False
        return all(
            self._follow_imports(file) and self._follow_exports(file)
            for file in {each.file for each in self._reshaped if self._is_in_both(each.file)}
        )

    def _is_in_both(self, file: str) -> bool:
        return file in self._old.files and file in self._new.files

    def _is_unfamiliar(self, library: str) -> bool:
        """Importing another library, or no longer doing so, may register or patch anything."""
        return bool(library and library not in PLAIN_LIBRARIES) and not all(
            any(index.library_of(each) == library for each in index.with_word(library))
            for index in (self._old, self._new)
        )

    def _follow_imports(self, file: str) -> bool:
        """False if the file now imports, or no longer imports, a module that has an effect."""
        if not any(each.alias and each.file == file for each in self._reshaped):
            return True
        before, after = (index.loaded_with([file, *self._entry]) for index in (self._old, self._new))
        self._lost_names.update(map(stem_of, before - after))
        for index, files in ((self._old, before - after), (self._new, after - before)):
            effects = ImportEffects(index)
            if any(effects.has_effect(each) for name in files for each in index.files[name].statements):
                return False
        return True

    def _follow_exports(self, file: str) -> bool:
        """False unless an edited `__all__` is a list of literals in both releases."""
        versions = [
            [each for each in side if each.is_export_list and each.file == file]
            for side in (self._removed, self._added)
        ]
        if not any(versions):
            return True
        before, after = ({text for each in side for text in each.strings} for side in versions)
        self._lost_names |= before ^ after
        names = (
            node for side in versions for each in side for node in each.nodes if isinstance(node, ast.Name)
        )
        return all(versions) and all(each.id == "__all__" for each in names)

    def impact(self) -> Impact | None:
        reached: set[TopLevelStatement] = set()
        libraries: set[str] = set()
        pending = [*self.statements, *(each for name in self._lost_names for each in self._new.using(name))]
        fragile: set[str] = set()
        while pending:
            found = self._spread(pending, reached)
            if any(self._effects.hands_on(each) for each in found.difference(self._removed, self._reshaped)):
                return None
            # Such a base may keep its subclasses, for whoever names it and for its own library.
            bases = [each for statement in found for each in self._effects.foreign_bases(statement)]
            libraries.update(library for library, _ in bases)
            if libraries & PLAIN_LIBRARIES:
                return None
            fragile = self._fragile_modules(reached)
            users = (each for _, base in bases for each in self._new.using(base))
            pending = [each for each in (*users, *self._hiding_failure_of(fragile)) if each not in reached]
        # Code that looks a name up at run time may find any.
        lookups = {each for word in LOOKUP_WORDS for each in self._new.with_word(word) if each.computes_names}
        if not all(each.is_definition for each in lookups):
            return None  # A table that is built at import from whatever is there.
        keeps_results = _calling_at_import(reached) or any(each.mentions & _CACHING for each in reached)
        self._spread(lookups, reached)
        traced = reached | self._stand_ins(reached)
        private = {each for each in reached if self._is_private_import(each)}
        return Impact(
            changes_code=True,
            places=frozenset((each.file, name) for each in traced for name in (*each.binds, "<lambda>"))
            | self._native.places,
            names=frozenset(self._lost_names.union(*(each.binds for each in reached - private))),
            imported_names=frozenset((stem_of(each.file), name) for each in private for name in each.binds),
            fragile_modules=frozenset(fragile),
            libraries=frozenset(libraries),
            modules=frozenset(map(stem_of, self._new.files)),
            shows_in_traces=not (self._reshaped or keeps_results or self._native.places),
        )

    def _spread(
        self, start: Iterable[TopLevelStatement], reached: set[TopLevelStatement]
    ) -> set[TopLevelStatement]:
        """Adds to `reached`, and returns what it added."""
        found = set()
        pending = list(start)
        followed: set[str] = set()
        while pending:
            statement = pending.pop()
            if statement in reached:
                continue
            reached.add(statement)
            found.add(statement)
            for name in statement.binds - followed:
                users = self._new.using(name)
                if self._is_private_import(statement):
                    stem = stem_of(statement.file)
                    pending += (
                        each
                        for each in users
                        if each.file == statement.file or stem in self._new.files[each.file].words
                    )
                else:
                    followed.add(name)
                    pending += users
            # What it puts in a global object, others read from there.
            pending += (each for name in statement.writes for each in self._new.defining(name))
        return found

    def _is_private_import(self, statement: TopLevelStatement) -> bool:
        """Whether another file must name its module to get the name that it binds."""
        if not statement.alias:
            return False
        if statement.file.endswith("__init__.py"):
            return isinstance(statement.node, ast.Import) and bool(self._new.library_of(statement))
        others = self._new.with_word(stem_of(statement.file))
        return not any(each.is_star_import and statement.file in self._new.files_of(each) for each in others)

    def _fragile_modules(self, reached: Collection[TopLevelStatement]) -> set[str]:
        files = {each.file for each in (*self._reshaped, *_calling_at_import(reached))}
        files.update(name for name in self._edited if not self._is_in_both(name))
        if files:
            files -= self._new.loaded_with(self._entry, surely=True)
        if not files:
            return files
        importing = (
            name
            for name in self._new.files
            for index in (self._old, self._new)
            if not files.isdisjoint(index.loaded_with([name]))
        )
        return files.union(importing) - self._new.loaded_with(self._entry, surely=True)

    def _hiding_failure_of(self, fragile: set[str]) -> Iterator[TopLevelStatement]:
        """The statements that import one of these modules in a function, or under a `try`."""
        for file in self._new.files.values() if fragile else ():
            for each in file.statements:
                trees = [
                    TopLevelStatement(each.file, tried)
                    for tried in each.guards
                    if isinstance(tried, ast.stmt)
                ]
                trees += [each] if each.is_tried or not each.alias else []
                if any(imports_any(tree, fragile) for tree in trees):
                    yield each

    def _stand_ins(self, reached: Collection[TopLevelStatement]) -> set[TopLevelStatement]:
        """For the reached statements that never show in a trace, the definitions that would."""
        names: set[str] = set()
        called: set[str] = set()
        for each in reached:
            if each.binds and (not each.alias or self._redirects(each)):
                names |= each.stand_ins
                called |= set() if each.is_definition else each.calls
        found: set[TopLevelStatement] = set()
        pending = [(name, name in called) for name in names]
        seen = set(pending)
        for name, is_called in pending:
            for each in (*self._new.defining(name), *self._old.defining(name)):
                found.add(each)
                # What a call returned may be anything that the function names.
                more = {(other, is_called) for other in (each.mentions if is_called else each.stand_ins)}
                pending += more - seen
                seen |= more
        return found

    def _redirects(self, statement: TopLevelStatement) -> bool:
        """Whether an import is there to offer a name, which may have led to other code before."""
        index = self._old if statement in self._removed else self._new
        others = index.files[statement.file].statements
        if statement in self._added:
            return self._is_in_both(statement.file) and any(each.is_star_import for each in others)
        is_used = any(not each.alias and statement.binds & each.mentions for each in others)
        is_for_others = statement.file.endswith("__init__.py") or not is_used
        return is_for_others and not index.library_of(statement) and statement in self._removed


def _sets_version(statement: TopLevelStatement) -> bool:
    return isinstance(statement.node, ast.stmt) and sets_version(statement.node)


def imports_any(statement: TopLevelStatement, files: Collection[str]) -> bool:
    return any(file in files for each in statement.imports for file in module_files(statement.file, each))


def _calling_at_import(reached: Collection[TopLevelStatement]) -> list[TopLevelStatement]:
    """Those that run reached code while their module is imported."""
    names = {name for each in reached if not each.alias for name in each.binds}
    return [each for each in reached if (each.calls | each.decorators) & names]


def _differences(
    old: Sequence[TopLevelStatement], new: Sequence[TopLevelStatement], field: str
) -> tuple[list[TopLevelStatement], list[TopLevelStatement]]:
    """Order counts among the statements that define one name, and among those that have an effect."""

    def group(statement: TopLevelStatement) -> frozenset[str]:
        return frozenset() if statement.is_effect else statement.binds

    codes: dict[frozenset[str], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((old, new)):
        for statement in side:
            codes[group(statement)][index].append(getattr(statement, field))
    differing = {name for name, (before, after) in codes.items() if before != after}
    return [each for each in old if group(each) in differing], [
        each for each in new if group(each) in differing
    ]
