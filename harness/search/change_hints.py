"""What the search needs to know of the change: which functions it is in, and which lines are yet to run."""

import ast
import functools
import re
from collections.abc import Collection
from enum import IntEnum
from typing import Any

from harness.changes.coverage import Coverage
from harness.changes.files import MODULE_LEVEL, parse
from harness.changes.marks import Mark
from harness.targets.release import Release


class Distance(IntEnum):
    """Of a piece of code from the change."""

    CHANGED = 0
    ON_THE_WAY = 1
    """In a function that changed, or that names one which did."""
    SAME_FILE = 2
    FAR = 3


class ChangeHints:
    """A function is always named as `file::function`. Two different packages have no change between them."""

    def __init__(self, release: Release | None = None, coverage: Coverage | None = None) -> None:
        self._release = release
        self._coverage = coverage
        changes = coverage.changes if coverage else []
        self._functions = {f"{each.file}::{each.symbol}" for each in changes}
        self._files = {each.file for each in changes}
        self._lines = {(each.file, each.line) for each in changes}
        self._tree = functools.cache(self._tree_of)
        self._code = functools.cache(self._code_of)

    @property
    def is_known(self) -> bool:
        return self._coverage is not None

    def is_run_by(self, ran: Collection[str], marks: Collection[Mark]) -> bool:
        """Whether any of these functions changed, or its module's top level, or a value that it read."""
        if self._coverage and self._coverage.is_used_by(marks):
            return True
        return any(
            name in self._functions or f"{_file(name)}::{MODULE_LEVEL}" in self._functions for name in ran
        )

    def leads_to_change(self, ran: Collection[str]) -> bool:
        return any(self.distance(name) <= Distance.ON_THE_WAY for name in ran)

    def distance(self, function: str, line: int = 0) -> Distance:
        if (_file(function), line) in self._lines:
            return Distance.CHANGED
        if function in self._functions or self._named_by(function):
            return Distance.ON_THE_WAY
        return Distance.SAME_FILE if _file(function) in self._files else Distance.FAR

    def lines_to_reach(self, ran: Collection[str], marks: Collection[Mark]) -> int:
        """How many changed lines and branches are yet to run, in these functions and in those that they name.

        What other ops ran does not count, so that an op's cases are the same in any shard and any order.
        """
        functions = {*ran, *(named for name in ran for named in self._named_by(name))}
        return self._coverage.unmet_needs(marks, functions) if self._coverage else 0

    def mentions(self, ran: Collection[str], option: str) -> bool:
        """Whether a changed function has this name in it, in any case: kernels write options in capitals."""
        return any(
            option.lower() in _words(self._code(name).lower()) for name in self._functions.intersection(ran)
        )

    def changed_files_match(self, ran: Collection[str], pattern: re.Pattern[str]) -> bool:
        """Whether the code of any function that ran in a changed file does."""
        return any(pattern.search(self._code(name)) for name in ran if _file(name) in self._files)

    def _named_by(self, function: str) -> list[str]:
        """The changed functions whose names it has in it.

        Methods such as `forward` are too common to tell.
        """
        return [self._by_name[word] for word in _words(self._code(function)) & self._by_name.keys()]

    @functools.cached_property
    def _by_name(self) -> dict[str, str]:
        return {name.partition("::")[2]: name for name in sorted(self._functions)}

    def _tree_of(self, file: str) -> ast.Module | None:
        path = self._release.root / file if self._release else None
        return parse(path) if path and path.is_file() else None

    def _code_of(self, function: str) -> str:
        file, _, qualified = function.partition("::")
        node: Any = self._tree(file) if self._functions else None
        for part in qualified.partition(".<")[0].split("."):
            node = next(
                (each for each in getattr(node, "body", ()) if getattr(each, "name", "") == part), None
            )
        return ast.unparse(node) if isinstance(node, ast.FunctionDef) else ""


def _file(function: str) -> str:
    return function.partition("::")[0]


@functools.lru_cache(4096)
def _words(code: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", code))
