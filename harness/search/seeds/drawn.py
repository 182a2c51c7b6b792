"""The seeds of a suite's op: what its strategies draw, repeatably."""

import math
from collections.abc import Callable, Iterator

from hypothesis.strategies import SearchStrategy

from harness.cases import drawing, magnitudes, values
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.recording import sizes
from harness.search.affordable import is_affordable
from harness.search.seeds.base import Seeds, Suits
from harness.suite.loading import Suites, suite_mistake
from harness.suite.op import Args, Op
from harness.trial.prepare import applies

ORDINARY_SHARE = 4
"""The ordinary class gets this many times the cases of another."""
_SHRINK_TRIALS = 30
_MISSES = 16
"""Draws that a class may leave unchanged, as transposing does a vector, before it is dropped."""
_POOL = 32
"""Draws for each case: Hypothesis starts with its smallest examples, and repeats itself."""


class DrawnSeeds(Seeds):
    def __init__(self, suites: Suites, op: Op, seed: int, cases: int) -> None:
        super().__init__(suites, op, seed, cases)
        self.dtypes = op.dtypes[1:]
        self.value_classes = [
            InputClass(values=name) for name in values.FIXED if op.nonfinite or name != values.NON_FINITE
        ]
        if "bfloat16" in op.dtypes:
            dtype = "" if op.dtypes[0] == "bfloat16" else "bfloat16"
            self.value_classes.append(InputClass(values=values.TINY_GRADIENTS, dtype=dtype))
        self.magnitude_classes = list(values.DRAWN)
        self._strategies = {"": op.cases, **op.classes, **op.refuses}
        self._pools: dict[str, list[Args]] = {}

    def example(self) -> Args:
        return self._draw(self.op.cases, "example", 1)[0]

    def wanted(self, input_class: InputClass, share: int) -> int:
        return self.cases * (ORDINARY_SHARE if input_class.is_ordinary else share)

    def candidates(self, input_class: InputClass, wanted: int, suits: Suits | None = None) -> Iterator[Args]:
        is_own = input_class.kind in self._strategies
        simplest, *rest = self._pool(input_class.kind if is_own else "")
        self.chance(input_class.name).shuffle(rest)
        # The simplest case is an edge of its own, and too plain to stand for a layout or a dtype.
        is_first = wanted > 1 and is_own and input_class.is_unvaried
        ordered = [simplest, *rest] if is_first else [*rest, simplest]
        return (args for args in ordered[: wanted + _MISSES] if suits is None or suits(args))

    def resizable(self) -> list[Args]:
        return [min(self._pool(""), key=lambda args: (-len(sizes.movable(args)), sizes.largest(args)))]

    def fresh(self, batch: int, count: int) -> Iterator[Case]:
        chance = self.chance(f"fresh {batch}")
        for _ in range(count):
            kind = chance.choice(["", *self.op.classes]) if chance.random() < 0.5 else ""
            pool = self._pool(kind)
            if batch > 0:  # Drawing is slow, so only spare time goes beyond the pools.
                pool = self._draw(self._strategies[kind], f"{kind} {batch}", 3 * count)[-count:]
            yield self.case(InputClass(kind), chance.choice(pool))

    def magnitudes(self, value_class: str) -> list[tuple[str, int]]:
        """Across the range of each dtype. The default of 2 cases takes one magnitude from each band."""
        batches = math.ceil(self.cases / 2)
        found = []
        for dtype in self.op.dtypes:
            seeds = (self._seed(f"{value_class} {dtype} {batch}") for batch in range(batches))
            drawn = [each for seed in seeds for each in magnitudes.draw(value_class, dtype, seed)]
            found += [(dtype, each) for each in drawn[: math.ceil(self.cases / (2 * batches) * len(drawn))]]
        return found

    def takes(self, input_class: InputClass, args: Args) -> bool:
        return input_class.dtype in ("", *self.dtypes) and applies(self.op, self.case(input_class, args))

    def probed(self, args: Args) -> Args | None:
        return args if is_affordable(self.op, self.case(InputClass(), args)) else None

    def shrink(self, start: Case, fails: Callable[[Args], bool]) -> None:
        """First the pool's arguments, until it accepts some."""
        kind = start.input_class.kind
        if kind not in self._strategies:
            return  # No strategy drew it.
        pool = self._pool(kind)
        if fails(pool[0]):
            return
        # Straight to the case that is known to fail.
        passed_over = {repr(args) for args in pool[: pool.index(start.args)]} if start.args in pool else set()
        drawing.shrink(
            self._strategies[kind],
            self._seed(kind),
            self._pool_size(kind),
            lambda args: repr(args) not in passed_over and fails(args),
        )

    def shrink_trials(self, is_first: bool) -> int:
        return _SHRINK_TRIALS

    def _pool(self, kind: str) -> list[Args]:
        """The arguments that classes with the same strategy take their cases from, the simplest first."""
        if kind not in self._pools:
            self._pools[kind] = self._draw(self._strategies[kind], kind, self._pool_size(kind))
        return self._pools[kind]

    def _pool_size(self, kind: str) -> int:
        return self.cases * (_POOL // 4 if kind else _POOL)

    def _draw(self, strategy: SearchStrategy[Args], name: str, count: int) -> list[Args]:
        try:
            drawn = drawing.draw(strategy, self._seed(name), count)
            if drawn:
                self.case(InputClass(), dict(drawn[0])).to_json()  # Raises unless it is plain data.
        except Exception as error:
            raise suite_mistake(error, self.suites.paths) from error
        return drawn
