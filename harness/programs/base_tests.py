"""Finds the base's own copy of the tests, where the new release is the working tree."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from harness.changes.files import is_packaging, is_test
from harness.common.errors import UsageError
from harness.programs.edits import Checkouts
from harness.project.config import find_config, load_config
from harness.project.programs import Programs
from harness.targets import git, trees


@dataclass(frozen=True)
class BaseTests:
    folder: Path
    """The base's counterpart of the current folder."""
    arguments: list[str]
    is_unedited: bool
    """Whether the change edits nothing but the package's code."""


def find(
    pair: Checkouts, module: str, given: Programs, present: Programs, scratch: Path, has_failures: bool
) -> BaseTests | None:
    """None if the base has no tests, or the change edits nothing but the package's code.

    `given` are the programs on the command line, and `present` those that the run has in all.
    With `has_failures`, any edit counts: a test that fails on both releases may read the checkout itself.
    """
    is_unedited = all(_cannot_change_tests(each.name, module) for each in pair.edits)
    if is_unedited and not has_failures:
        return None
    if isinstance(pair.base, str):
        git.export(pair.root, pair.base, scratch)
        (scratch / ".git").mkdir(exist_ok=True)  # The search for a configuration ends here.
    else:
        trees.copy_files(
            pair.base, trees.source_files(pair.base), scratch
        )  # Tests may write beside themselves.
    folder = scratch / Path.cwd().resolve().relative_to(pair.root)
    if not folder.is_dir():
        return None
    with contextlib.chdir(folder):
        configured = Programs()
        with contextlib.suppress(UsageError):  # The change may be what repairs it.
            configured = load_config(find_config(folder)).programs
        own = given.or_else(configured)
        arguments = (own if own.test_paths else present).with_existing_tests().pytest
    return BaseTests(folder, list(arguments), is_unedited) if arguments else None


def _cannot_change_tests(file: str, module: str) -> bool:
    top = module.partition(".")[0]
    is_code = file.endswith(".py") and top in file.removesuffix(".py").split("/")
    return is_packaging(file) or (is_code and not is_test(file))
