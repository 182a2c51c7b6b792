"""The limits that a release holds its inputs against, learnt from the operands of its comparisons.

A seed runs on both releases with its comparisons logged, and then with other sizes and values. An operand
that stayed the same is a limit, wherever it came from. A comparison that the releases do not share is
changed.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from harness.cases import values
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.recording import sizes
from harness.recording.model import Sizes
from harness.search.change_hints import ChangeHints, Distance
from harness.search.runner import Runner
from harness.suite.op import ASPECTS
from harness.worker.outcome import LoggedComparison

_SIZE_LIMITS = range(64, 2**17 + 1)
"""Other sizes reach smaller ones, and no case can afford larger ones."""
_LEAST_VALUE = 1e-12
_MOST_VALUE = 1e6
"""A larger number stands in for infinity."""


class ComparisonKey(NamedTuple):
    function: str
    line: int
    text: str
    is_equality: bool


class _Seen(NamedTuple):
    comparison: LoggedComparison
    aspect: str
    distance: Distance


class _Limit(NamedTuple):
    value: int | float | str
    other: int | float | str | None
    """What the seed held against it."""
    seen: _Seen


@dataclasses.dataclass
class Operands:
    runner: Runner
    change: ChangeHints
    seed: Case | None
    _logs: dict[str, list[_Seen]] = dataclasses.field(default_factory=dict)

    @property
    def changed_sizes(self) -> list[int]:
        """The limits in changed comparisons that could be sizes, and the tiles that only one release has."""
        found = [*self._sizes(Distance.CHANGED), *self._changed_tiles]
        return list(dict.fromkeys(found))

    @property
    def other_sizes(self) -> list[int]:
        """The largest tile, and then the other limits: the nearest to the change first, then the largest."""
        tiles = sorted(self.runner.corpus.tiles, reverse=True)[:1]
        return [*tiles, *(size for each in Distance for size in sorted(self._sizes(each), reverse=True))]

    @property
    def tested_values(self) -> list[float]:
        """The numbers that values are compared with, in or on the way to changed code."""
        return self._numbers(each for each in self._limits if each.seen.distance <= Distance.ON_THE_WAY)

    @property
    def tested_gradients(self) -> list[float]:
        in_backward = (
            each
            for each in self._limits
            if each.seen.aspect == "backward" and each.seen.distance < Distance.FAR
        )
        return self._numbers(each for each in in_backward if each.seen.comparison.is_equality)

    @property
    def words(self) -> list[str]:
        """The texts that code in changed files compares with, or has as a table's keys."""
        near = (each.comparison for each in self._of_the_seed if each.distance < Distance.FAR)
        return list(
            dict.fromkeys(word for each in near for word in (each.left, each.right) if isinstance(word, str))
        )

    def compared_with(self, option: int | float) -> list[int | float]:
        """The numbers that one of this value was held against, in or on the way to changed code."""
        near = (each for each in self._limits if each.seen.distance <= Distance.ON_THE_WAY)
        found = (each.value for each in near if each.other == option and type(each.other) is type(option))
        return list(dict.fromkeys(each for each in found if not isinstance(each, str)))

    def gaps(self, case: Case) -> dict[ComparisonKey, int]:
        """How far apart each comparison of two integers is, in or on the way to changed code.

        The nearest first.
        """
        found: dict[ComparisonKey, int] = {}
        for each, _, distance in self._log(case):
            if distance <= Distance.ON_THE_WAY and isinstance(each.left, int) and isinstance(each.right, int):
                found.setdefault(
                    ComparisonKey(each.function, each.line, each.text, each.is_equality),
                    each.left - each.right,
                )
        return found

    def _sizes(self, distance: Distance) -> list[int]:
        return [
            each.value
            for each in self._limits
            if each.seen.distance is distance and type(each.value) is int and each.value in _SIZE_LIMITS
        ]

    def _numbers(self, limits: Iterator[_Limit]) -> list[float]:
        """Of these limits, those that a tensor's values may be held against."""
        of_values = (
            each.value
            for each in limits
            if each.seen.comparison.is_of_values or isinstance(each.other, float)
        )
        numbers = (float(each) for each in of_values if not isinstance(each, str))
        return list(dict.fromkeys(each for each in numbers if _LEAST_VALUE <= abs(each) <= _MOST_VALUE))

    @property
    def _of_the_seed(self) -> list[_Seen]:
        return self._log(self.seed) if self.seed else []

    @functools.cached_property
    def _changed_tiles(self) -> list[int]:
        if not (self.seed and self.change.is_known):
            return []
        old, new = (set(outcome.tiles) for outcome in self.runner.probe(self.seed))
        return sorted((each for each in old ^ new if each in _SIZE_LIMITS), reverse=True)

    @functools.cached_property
    def _limits(self) -> list[_Limit]:
        """The operands that do not follow the seed's sizes and values, the nearest to the change first."""
        if self.seed is None or not self._of_the_seed:
            return []
        movable = sizes.movable(self.seed.args)
        doubled = sizes.resized(self.seed.args, {size: 2 * size for size in movable}, Sizes.VARIED)
        other_values = self.seed.input_class.combined_with(
            InputClass(values=self.seed.input_class.values or values.OTHER)
        )
        contrast = self.runner.seeds.varied(
            self.seed, doubled, other_values if self.seed.input_class.number is None else None
        )
        again: dict[tuple[str, str], set[object]] = {}
        for each, _, _ in self._log(dataclasses.replace(contrast, seed=contrast.seed + 1)):
            again.setdefault((each.function, each.text), set()).update((each.left, each.right))
        found = []
        for seen in self._of_the_seed:
            each = seen.comparison
            for value, other in ((each.left, each.right), (each.right, each.left)):
                stays = (
                    value in again[each.function, each.text]
                    if (each.function, each.text) in again
                    else value not in movable
                )
                if value is not None and stays:
                    found.append(_Limit(value, other, seen))
        return found

    def _log(self, case: Case) -> list[_Seen]:
        if case.key not in self._logs:
            old, new = (
                [(each, aspect) for aspect in ASPECTS for each in outcome.of(aspect).comparisons]
                for outcome in self.runner.probe(case)
            )
            in_old, in_new = ({_apart_from_its_line(each) for each, _ in side} for side in (old, new))
            found = []
            for each, aspect in (
                *new,
                *(pair for pair in old if _apart_from_its_line(pair[0]) not in in_new),
            ):
                is_shared = _apart_from_its_line(each) in in_old & in_new or not self.change.is_known
                found.append(
                    _Seen(
                        each,
                        aspect,
                        self.change.distance(each.function, each.line) if is_shared else Distance.CHANGED,
                    )
                )
            self._logs[case.key] = sorted(found, key=lambda each: each.distance)
        return self._logs[case.key]


def _apart_from_its_line(each: LoggedComparison) -> tuple[object, ...]:
    """And from its file, which a change may have renamed."""
    return each.function.partition("::")[2], each.text, each.left, each.right
