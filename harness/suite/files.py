"""The files that a suite is made of."""

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path


def files_of(suite: Path) -> list[Path]:
    """Its own, and the helpers that they import by relative names, at any depth and inside functions too."""
    pending = sorted(suite.rglob("*.py")) if suite.is_dir() else [suite]
    found: dict[Path, None] = {}
    while pending:
        file = pending.pop()
        if file not in found and file.is_file():
            found[file] = None
            with contextlib.suppress(SyntaxError, ValueError):  # Loading the suite reports that.
                pending += _imported_by(file)
    return list(found)


def _imported_by(file: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.ImportFrom) or not 0 < node.level <= len(file.parents):
            continue
        for alias in node.names:
            path = file.parents[node.level - 1]
            for part in filter(None, [*(node.module or "").split("."), alias.name]):
                path /= part
                yield from (path.with_name(f"{part}.py"), path / "__init__.py")
