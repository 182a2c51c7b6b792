"""The source diff as hunks, and scratch copies of the new release with some of them undone."""

import ast
import dataclasses
import difflib
import itertools
import operator
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.changes.cpp.diff import CppDiff as CppDiff
from harness.changes.cpp.outline import NodeKind, outline_of
from harness.changes.files import MAX_PARSED_BYTES, MODULE_LEVEL, Definition, differing_files, parse
from harness.model.finding import Cause
from harness.targets.extensions.recipe import SOURCES
from harness.targets.release import Release

_SHOWN_LINES = 40
MOST_MATCHING_STEPS = 5_000_000
"""For one file. Without a limit, difflib's work can grow with the cube of its length."""
_COMPILED = (".so", ".pyd", ".dylib")


@dataclass(frozen=True)
class Hunk:
    file: str
    symbol: str
    start: int
    """The index of its first line in the new file."""
    old: tuple[bytes, ...]
    new: tuple[bytes, ...]
    in_body: bool = False
    """Whether it lies in a function's body, and so can be undone without regard to imports and callers."""

    def cause(self, proven: bool) -> Cause:
        lines = [
            sign + line.decode(errors="replace").rstrip()
            for sign, side in (("-", self.old), ("+", self.new))
            for line in side
        ]
        if len(lines) > _SHOWN_LINES:
            lines[_SHOWN_LINES:] = [f" ... and {len(lines) - _SHOWN_LINES} more lines"]
        return Cause(self.file, self.symbol, self.start + 1, "\n".join(lines), proven)


class HunkDiff:
    """A file's hunks are worked out only when asked for, since most have nothing to do with a case."""

    def __init__(self, old: Release, new: Release) -> None:
        self.release = new
        differing = {name: (before, after) for name, before, after in differing_files(old, new)}
        self.compiled = [name for name in differing if name.endswith(_COMPILED)]
        native = CppDiff(old, new)
        differing |= {name: (native.old.paths.get(name), native.new.paths.get(name)) for name in native.files}
        self._files = {
            name: paths
            for name, paths in differing.items()
            if (name.endswith(".py") or name in native.files)
            and all(p is None or p.stat().st_size <= MAX_PARSED_BYTES for p in paths)
        }
        self._hunks: dict[str, list[Hunk]] = {}

    @property
    def files(self) -> list[str]:
        return list(self._files)

    def hunks(self, files: Collection[str]) -> list[Hunk]:
        for name in files:
            if name in self._files and name not in self._hunks:
                self._hunks[name] = _hunks(name, *self._files[name])
        return [hunk for name in self._files if name in files for hunk in self._hunks[name]]

    def undone(self, hunks: Collection[Hunk], folder: Path) -> Release:
        """A copy of the new release in `folder`, with these hunks as they were in the old one."""
        _copy(self.release, folder)
        for name in {hunk.file for hunk in hunks}:
            lines = _lines(self._files[name][1])
            for hunk in sorted((h for h in hunks if h.file == name), key=lambda h: -h.start):
                lines[hunk.start : hunk.start + len(hunk.new)] = hunk.old
            path = folder / name
            if not name.endswith(".py") and (folder / SOURCES).is_dir():
                if path.is_file():  # It is shipped too.
                    _replace(path, b"".join(lines))
                path = folder / SOURCES / name
            _replace(path, b"".join(lines))
        return dataclasses.replace(self.release, root=folder)


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale in (path, *path.parent.glob(f"__pycache__/{path.stem}.*")):
        stale.unlink(missing_ok=True)  # A link: writing through it would change the cache.
    path.write_bytes(content)


def with_old_file(old: Release, new: Release, name: str, folder: Path) -> Release:
    """A copy of the new release in `folder`, with one whole file as it was in the old one."""
    _copy(new, folder)
    (folder / name).unlink(missing_ok=True)  # A link: writing through it would change the cache.
    if (old.root / name).is_file():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(old.root / name, folder / name)
    return dataclasses.replace(new, root=folder)


def _copy(release: Release, folder: Path) -> None:
    top = release.module.split(".")[0]
    part = top if release.in_place and (release.root / top).is_dir() else ""
    if part or not release.in_place:
        shutil.copytree(release.root / part, folder / part, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, copy: str) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)


def _lines(path: Path | None) -> list[bytes]:
    return [line + b"\n" for line in path.read_bytes().splitlines()] if path else []


def _hunks(name: str, old: Path | None, new: Path | None) -> list[Hunk]:
    before = _lines(old)
    after = _lines(new)
    is_python = name.endswith(".py")
    symbols, bodies = zip(*map(_python_lines if is_python else _cpp_lines, (old, new)), strict=True)
    comment = b"#" if is_python else b"//"
    found = []
    for a, a_end, b, b_end in _changes(before, after):
        # The first line with code on it names the hunk: a new line if there is one, else an old one.
        lines = [(1, at, after[at]) for at in range(b, b_end)] + [
            (0, at, before[at]) for at in range(a, a_end)
        ]
        coded = [
            (side, at + 1)
            for side, at, line in lines
            if line.strip() and not line.strip().startswith(comment)
        ]
        if coded:
            symbol = next(
                (symbols[side][line] for side, line in coded if line in symbols[side]), MODULE_LEVEL
            )
            inside = all(line in bodies[side] for side, line in coded)
            found.append(Hunk(name, symbol, b, tuple(before[a:a_end]), tuple(after[b:b_end]), inside))
    return found


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Finds no more matches once its steps are spent, which leaves the remaining edits in larger hunks.

    As in patience diff, lines that stand once on each side are matched first. The longest match may pair a
    block with its twin further down, and kernels repeat their loads.
    """

    a: list[bytes]
    b: list[bytes]
    b2j: dict[bytes, list[int]]
    steps = 0

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        self.steps += len(self.b[blo:bhi]) + sum(1 + len(self.b2j.get(line, ())) for line in self.a[alo:ahi])
        if self.steps > MOST_MATCHING_STEPS:
            return difflib.Match(alo, blo, 0)
        before = Counter(self.a[alo:ahi])
        after = Counter(self.b[blo:bhi])
        places = self.b2j
        self.b2j = {
            line: places[line] for line in before if before[line] == after[line] == 1 and line in places
        }
        anchored = super().find_longest_match(alo, ahi, blo, bhi)
        self.b2j = places
        return anchored if anchored.size else super().find_longest_match(alo, ahi, blo, bhi)


def _changes(before: list[bytes], after: list[bytes]) -> Iterator[tuple[int, int, int, int]]:
    """In a long file difflib passes over blank and other common lines, which joins the edits around them."""
    for tag, a, a_end, b, b_end in _Matcher(None, before, after).get_opcodes():
        if a_end - a != b_end - b:
            yield a, a_end, b, b_end
        elif tag != "equal":
            for differs, run in itertools.groupby(map(operator.ne, before[a:a_end], after[b:b_end])):
                length = len(list(run))
                if differs:
                    yield a, a + length, b, b + length
                a = a + length
                b = b + length


def _python_lines(path: Path | None) -> tuple[dict[int, str], set[int]]:
    """The symbol of each line, and the lines that are in the body of a function."""
    tree = parse(path) if path else None
    return _symbols(tree), _body_lines(tree)


def _cpp_lines(path: Path | None) -> tuple[dict[int, str], set[int]]:
    outline = outline_of(path)
    functions = [node for node in outline.nodes if node.kind is NodeKind.FUNCTION]
    bodies = {line for node in functions for line in range(node.last_own + 1, node.last)}
    return {line: node.symbol for node in functions for line in node.lines}, bodies


def _symbols(owner: ast.AST | None, prefix: str = "") -> dict[int, str]:
    """The function, method or class that each line belongs to."""
    found: dict[int, str] = {}
    for node in ast.iter_child_nodes(owner) if owner else ():
        if isinstance(node, Definition):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found |= dict.fromkeys(range(first, (node.end_lineno or 0) + 1), prefix + node.name)
            if isinstance(node, ast.ClassDef):
                found |= _symbols(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.stmt | ast.excepthandler):  # Kernels often stand under `if HAS_TRITON:`.
            found |= _symbols(node, prefix)
    return found


def _body_lines(tree: ast.Module | None) -> set[int]:
    functions = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.FunctionDef))
    return {line for node in functions for line in range(node.body[0].lineno, (node.end_lineno or 0) + 1)}
