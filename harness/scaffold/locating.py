"""Finds the project in a repository that may hold several, and its tests."""

import contextlib
import os
import re
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.common.errors import BrokenRelease, UsageError
from harness.common.files import read_toml
from harness.report.formatting import listed
from harness.targets import build
from harness.targets.install import package_named_by
from harness.targets.spec import parse_target
from harness.targets.trees import NOT_PACKAGES, source_files

_MOST_DEPTH = 3
_NOT_OURS = {*NOT_PACKAGES, "third_party", "3rdparty", "external", "vendor"}
_KERNEL = re.compile(rb"@triton\.jit|__global__")


def project_folder(package: str | None) -> Path:
    """The current one, if it holds a package. Otherwise the one below it that has kernels, or that name."""
    here = Path.cwd()
    if _is_project(here) or package_named_by(parse_target(".")):
        return here
    files = source_files(here)
    below = sorted({each.parent for each in files if each.name in ("setup.py", "pyproject.toml")} - {here})
    below = [each for each in below if _may_be_ours(each.relative_to(here)) and _is_project(each)]
    if package:
        names = {each: package_named_by(parse_target(str(each))) or "" for each in below}
        return next(
            (each for each in below if canonicalize_name(names[each]) == canonicalize_name(package)), here
        )
    sources = [each for each in files if each.suffix in (".py", ".cu") and each.is_file()]
    with_kernels = [
        each
        for each in below
        if any(_KERNEL.search(file.read_bytes()) for file in sources if file.is_relative_to(each))
    ]
    found = with_kernels or below
    if len(found) > 1:
        folders = listed([each.relative_to(here).as_posix() for each in found], 6)
        raise UsageError(
            f"There are several projects here: {folders}. Run this in one of them, or pass --package NAME."
        )
    return found[0] if found else here


def _is_project(folder: Path) -> bool:
    with contextlib.suppress(BrokenRelease):
        return build.is_project(folder)
    return True


def _may_be_ours(folder: Path) -> bool:
    return len(folder.parts) <= _MOST_DEPTH and _NOT_OURS.isdisjoint(folder.parts)


def tests_of(config: Path, top: Path) -> list[str]:
    """Where pytest is told to look, or else the outermost folders of tests and the test files.

    `top` is a folder above the project's, whose tests serve if it has none of its own.
    """
    options = read_toml(config).get("tool", {}).get("pytest", {}) if config.exists() else {}
    named = options.get("ini_options", options).get("testpaths", [])
    named = [path for path in (named.split() if isinstance(named, str) else named) if Path(path).exists()]
    if named:
        return named
    found: dict[str, None] = {}
    for file in source_files(Path.cwd()):
        if file.match("test_*.py") or file.match("*_test.py"):
            path = file.relative_to(Path.cwd())
            folders = [
                folder for folder in reversed(path.parents) if folder.name.lower() in ("test", "tests")
            ]
            found[(folders[0] if folders else path).as_posix()] = None
    at_the_top = [path for path in found if path.lower() in ("test", "tests")]
    # A small project may keep its tests in one file, which pytest runs only when it is named.
    alone = [name for name in ("test.py", "tests.py") if _defines_tests(Path(name))]
    above = [
        os.path.relpath(top / name)
        for name in ("test", "tests")
        if top != Path.cwd() and (top / name).is_dir()
    ]
    return at_the_top or list(found) or alone or above


def _defines_tests(file: Path) -> bool:
    return file.is_file() and b"def test" in file.read_bytes()
