"""Which files and functions differ between two releases, with what cannot matter set apart."""

import ast
import filecmp
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from harness.common.errors import without_credentials
from harness.model.report import FileChange, Source
from harness.targets import native_sources
from harness.targets.release import Release
from harness.targets.resolving import applicable

MODULE_LEVEL = "<module>"
MAX_PARSED_BYTES = 4 * 2**20
"""A larger file is generated code or data, and is reported as changed without its functions."""
MAX_SYNTAX_DEPTH = 200
"""Likewise for a deeper one, which the standard library parses and then cannot print."""
_PACKAGING = re.compile(
    r"\.(dist|egg)-info/|^(bin|\.github)/|(^|/)(LICENSE|README|NOTICE|CHANGELOG)[^/]*$|\.(md|rst)$"
)
_VERSION_NAME = re.compile(r"_*(version(_tuple|_info)?|commit_id|git_version)_*", re.IGNORECASE)
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def diff_source(old: Release, new: Release) -> Source:
    differing = list(differing_files(old, new))
    changes = [_change(*each) for each in differing if new.matters(each[0])]
    elsewhere = len(differing) - len(changes)
    shipped = {each.path for each in changes}
    changes += [each for each in _built_in_changes(old, new) if each.path not in shipped]
    return Source(changes, _requirements(old, new), elsewhere)


def _built_in_changes(old: Release, new: Release) -> Iterator[FileChange]:
    """Native sources are compiled into a package, and are seldom among its installed files."""
    before, after = (native_sources.of_release(side.root, side.files()) for side in (old, new))
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name) and new.matters(name) and not is_test(name):
            yield FileChange(
                name, "added" if name not in before else "changed" if name in after else "removed"
            )


def differing_files(old: Release, new: Release) -> Iterator[tuple[str, Path | None, Path | None]]:
    # The metadata folder has the version in its name.
    before, after = (
        {re.sub(r"-[^-/]+(?=\.dist-info/)", "", name): path for name, path in release.files().items()}
        for release in (old, new)
    )
    for name in sorted(before.keys() | after.keys()):
        if (
            name not in before
            or name not in after
            or not filecmp.cmp(before[name], after[name], shallow=False)
        ):
            yield name, before.get(name), after.get(name)


def parse(path: Path) -> ast.Module | None:
    if path.suffix != ".py" or path.stat().st_size > MAX_PARSED_BYTES:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The last is the parser's "too complex".
        return None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_SYNTAX_DEPTH):
        for node in level:
            if isinstance(node, ast.Constant) and type(node.value) is int and node.value.bit_length() > 2000:
                node.value = hex(node.value)  # Python refuses to print it in decimal.
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    return None


def is_test(file: str) -> bool:
    """By pytest's conventions, and by the usual names of test folders."""
    path = PurePosixPath(file)
    is_named = path.name.startswith(("test_", "conftest")) or path.name.endswith("_test.py")
    return is_named or not {"tests", "test"}.isdisjoint(path.parts[:-1])


def is_packaging(name: str) -> bool:
    return bool(_PACKAGING.search(name)) and not name.endswith(".py")


def _change(name: str, old: Path | None, new: Path | None) -> FileChange:
    noise = "packaging" if is_packaging(name) else ""
    if old is None or new is None:
        return FileChange(name, "added" if old is None else "removed", noise=noise)
    before = parse(old)
    after = parse(new)
    if before is None or after is None:
        return FileChange(name, "changed", noise=noise)
    first = _fingerprints(before.body)
    second = _fingerprints(after.body)
    symbols = [symbol for symbol in second | first if first.get(symbol) != second.get(symbol)]
    if symbols == ["<version>"]:
        return FileChange(name, "changed", noise="version bump")
    symbols = [symbol for symbol in symbols if symbol != "<version>"]
    return FileChange(name, "changed", symbols, "" if symbols else "comments and formatting")


def _fingerprints(body: list[ast.stmt], owner: str = "") -> dict[str, list[str]]:
    """Each function's and class's code, without positions, comments or docstrings."""
    found: dict[str, list[str]] = {}
    for node in body:
        name = owner or MODULE_LEVEL
        if isinstance(node, Definition):
            name = f"{owner}.{node.name}" if owner else node.name
            if isinstance(node, ast.ClassDef):
                found |= _fingerprints(node.body, name)
                node.body = []
            else:
                node.body = [inner for inner in node.body if not is_docstring(inner)]
        elif is_docstring(node):
            continue
        elif not owner and sets_version(node):
            name = "<version>"
        found.setdefault(name, []).append(ast.dump(node))
    return found


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def sets_version(node: ast.stmt) -> bool:
    targets: list[ast.expr] = []
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AnnAssign):
        targets = [node.target]
    return bool(targets) and all(_VERSION_NAME.fullmatch(ast.unparse(target)) for target in targets)


def _requirements(old: Release, new: Release) -> list[str]:
    before, after = (
        {canonicalize_name(r.name): str(r) for r in applicable(side.requires)} for side in (old, new)
    )
    changes = []
    if old.requires_python != new.requires_python:
        changes.append(
            f"Python {new.requires_python or 'of any version'} (before: {old.requires_python or 'any'})"
        )
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            changes.append(f"no longer needs {before[name]}")
        elif before.get(name) != after[name]:
            changes.append(
                f"now needs {after[name]}" + (f" (before: {before[name]})" if name in before else "")
            )
    return [without_credentials(change) for change in changes]
