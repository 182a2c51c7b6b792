"""What the judge says of one release, and of the two together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from harness.cases.case import encode
from harness.judge.arrays import Array
from harness.model.finding import Element, Evidence, Step
from harness.model.states import Fault, Kind, State, Status
from harness.suite.op import Args
from harness.worker.outcome import PassResult

_MAP_CELLS = 32


@dataclass(frozen=True)
class Judgement:
    """One release on one output, or on one fault."""

    state: State
    message: str = ""
    output: str = ""
    excess: float = 0.0
    """The largest error over its tolerance: wrong above 1."""
    roundings: float = 0.0
    """The largest error, in roundings of the largest true value."""
    error: float | None = None
    """The largest error over the largest true value."""
    tolerance: float | None = None
    element: Element | None = None
    wrong_where: Array | None = field(default=None, compare=False)
    is_near: bool = False
    """Whether it is about as accurate as float32 arithmetic and one rounding make a result."""
    if_held_strictly: "Judgement | None" = None
    """For a result that is far from the truth, and right only because plain torch is as bad."""
    steps: Sequence["Judgement"] = ()
    defaults: Args = field(default_factory=dict)
    fault: Fault | None = None
    exception: str = ""

    @staticmethod
    def of_failure(result: PassResult) -> "Judgement":
        if result.failure is None:
            return Judgement(result.state)
        return Judgement(result.state, result.failure.message, exception=result.failure.exception)

    def evidence(self) -> Evidence:
        return Evidence(
            self.state,
            self.message,
            self.output,
            finite(self.error),
            finite(self.tolerance),
            _coarse(self.wrong_where),
            [Step(step.state, finite(step.error), finite(step.tolerance)) for step in self.steps],
            encode(self.defaults),
            self.element,
            self.fault,
            self.exception,
        )


class Topic(NamedTuple):
    """One thing that can differ between two outcomes of a case."""

    kind: Kind
    aspect: str
    detail: str = ""
    """Which fault or property is meant; empty for the values."""


def values_of(aspect: str) -> Topic:
    return Topic(Kind.NUMERICS, aspect)


@dataclass(frozen=True)
class Result:
    """Both releases on one topic."""

    status: Status
    summary: str
    old: Judgement | None
    new: Judgement
    non_vacuous: bool = True
    """Whether an all-zero result would have failed."""
    warning: str = ""
    jitters: bool = False
    """Whether the old release gave other bits when the case ran again."""
    is_undecided: bool = False
    """Whether the releases differ, and nothing says which is wrong."""
    is_local: bool = False
    """For a fix: whether its law can be tested on any case, and so explains nothing in another."""

    @property
    def sides(self) -> list[Judgement]:
        return [self.old, self.new] if self.old else [self.new]

    @property
    def is_judged(self) -> bool:
        return self.status is not Status.NOT_CHECKED

    @property
    def culprit(self) -> Judgement:
        """The side that a bug is in."""
        return self.old if self.old and self.status is Status.FIXED else self.new

    @property
    def only_bits(self) -> bool:
        """Whether both are right, and nothing but their rounding tells them apart."""
        both_right = self.old is not None and self.old.state is self.new.state is State.RIGHT
        return self.status is Status.CHANGED and both_right and not self.warning

    def given_jitter(self) -> "Result":
        """This result, once the old release is known to vary by itself."""
        if not self.only_bits:
            return replace(self, jitters=True)
        summary = "right; other bits, as the old release's vary by themselves"
        return replace(self, jitters=True, status=Status.SAME, summary=summary)

    @property
    def alike(self) -> bool:
        """Whether nothing tells the releases apart, be they right or wrong."""
        if self.status is Status.SAME:
            return True
        old = self.old or self.new
        same = (old.state, old.message, old.error) == (self.new.state, self.new.message, self.new.error)
        return same and self.status in (Status.PRE_EXISTING, Status.NOT_CHECKED)


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _coarse(wrong: Array | None) -> list[list[float]]:
    if wrong is None:
        return []
    rows = torch.from_numpy(wrong).reshape(1, -1, wrong.shape[-1]).float()
    size = (min(rows.shape[1], _MAP_CELLS), min(rows.shape[2], _MAP_CELLS))
    cells = torch.nn.functional.adaptive_avg_pool2d(rows, size)
    return [[math.ceil(share * 100) / 100 for share in row] for row in cells[0].tolist()]
