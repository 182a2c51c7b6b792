"""Answers for a change to nothing but documents and comments, before anything is installed or imported."""

import ast
import contextlib
from pathlib import Path

from harness.changes.impact import Impact
from harness.changes.source_index import parse_text
from harness.common.errors import UsageError
from harness.comparison.plan import Plan
from harness.programs.checkout_code import CheckoutCode
from harness.programs.edits import PYTEST_FILES, FileEdit, checkouts
from harness.programs.reach import reach_of_tests
from harness.targets import trees
from harness.targets.spec import Origin


def changes_only_prose(plan: Plan) -> bool:
    """True only for a commit against the working tree, and if no test may read what was edited."""
    request = plan.request
    if len(plan.specs) != 2 or not (request.may_save_work and request.is_current):
        return False
    old, new = plan.specs
    is_branch = (
        old.kind is Origin.GIT and new.kind is Origin.FOLDER and Path(new.place) == Path.cwd().resolve()
    )
    if not is_branch or old.package != new.package or any(side.pins for side in request.sides):
        return False
    pair = checkouts(old, new)
    with contextlib.suppress(OSError, RecursionError, UsageError):
        # A build may need a document that is gone.
        if not (pair and pair.edits and all(each.is_prose and each.path.exists() for each in pair.edits)):
            return False
        module = plan.suites.package(plan.package).module or plan.package.replace("-", "_")
        code = CheckoutCode(plan.programs.with_existing_tests().test_paths, module)
        if _has_doctests(plan, code) or (any(map(_edits_docstrings, pair.edits)) and _reads_docstrings(code)):
            return False
        reach = reach_of_tests(code, Impact(), pair.edits)
        return not any(any(names.values()) for file, names in reach.items() if _may_hold_tests(file, code))
    return False


def _may_hold_tests(file: Path, code: CheckoutCode) -> bool:
    """A script among the tests has functions too."""
    names = (name for each in code.source(file).statements if each.is_definition for name in each.binds)
    return "test" in file.name or any("test" in name.lower() for name in names)


def _has_doctests(plan: Plan, code: CheckoutCode) -> bool:
    if any("doctest" in each for each in plan.programs.pytest):
        return True
    if any(path.is_file() and path.suffix != ".py" for path in code.test_paths):
        return True
    folders = {folder for path in code.test_paths for folder in (path, *path.parents)}
    files = (folder / name for folder in folders for name in (*PYTEST_FILES, "pyproject.toml", "conftest.py"))
    return any(b"doctest" in each.read_bytes() for each in files if each.is_file())


def _edits_docstrings(edit: FileEdit) -> bool:
    versions = (parse_text(text or b"") for text in (edit.before, edit.after) if edit.is_python)
    return len({ast.dump(tree) for tree in versions if tree}) > 1


def _reads_docstrings(code: CheckoutCode) -> bool:
    """Code that formats a docstring at import can fail on an edited one."""
    files = [each for each in trees.source_files(Path.cwd()) if each.suffix == ".py"]
    own = [each for each in files if code.is_in_package(each)] or files
    return any(b"__doc__" in each.read_bytes() for each in own)
