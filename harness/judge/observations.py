"""Everything that is known about one case. `diagnose` adds to it, and `judge` only reads it."""

import dataclasses
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from harness.judge.reference import OutputKey, Reference
from harness.judge.reference_source import Evaluation
from harness.model.states import Fault, Status
from harness.worker.outcome import Outcome

OLD = 0
NEW = 1
"""The index of each side."""
RIGHT_SIDE = {Status.REGRESSED: OLD, Status.FIXED: NEW}
"""The statuses in which the releases differ, each with the side that is right."""


@dataclass(frozen=True)
class Side:
    """What one release did."""

    outcome: Outcome
    reference: Reference
    """The sides share one, unless their defaults differ."""
    rerun: Outcome | None = None
    """The same case with the other poison."""
    dependence: dict[str, Fault] = field(default_factory=dict)
    """By aspect, what made the two runs differ."""
    draws: tuple[Evaluation, ...] | None = None
    """For a random op, its results for other seeds."""
    reference_from: int | None = None
    """The side whose results are its reference, if that is not the first to return any."""


class Law(StrEnum):
    """What a right op keeps to, in the words for one that does not."""

    FINITE = "the other release's result is finite"
    STRIDES = "it disagrees with its own result on contiguous tensors"
    PRECISION = "it disagrees with its own result at a higher precision"
    GRADIENT = "it disagrees with finite differences of its own forward pass"
    MEMORY = "it has a memory fault or a race"
    FORWARD = "its forward pass is wrong"


@dataclass(frozen=True)
class Ruling:
    """On an output that the releases differ in. Without a law, none decides."""

    law: Law | None = None
    broken_by: tuple[int, ...] = ()


@dataclass(frozen=True)
class Observations:
    sides: tuple[Side, ...]
    """The old release and the new one, or one alone."""
    accuracy_gaps: frozenset[OutputKey] = frozenset()
    """The outputs in which one side was seen to be near the truth and the other far, on other values too."""
    lost_defaults: bool = False
    """Whether a default changed, and the new release was seen not to take the old value as an option."""
    rulings: dict[OutputKey, Ruling] = field(default_factory=dict)
    """For a recorded op."""
    seldom_varied: frozenset[str] = frozenset()
    """The aspects in which one side varied by itself, and hardly ever did so again."""

    def with_side(self, index: int, **changes: Any) -> "Observations":
        sides = list(self.sides)
        sides[index] = dataclasses.replace(sides[index], **changes)
        return dataclasses.replace(self, sides=tuple(sides))

    def with_reference(self, old: Reference, new: Reference) -> "Observations":
        sides = [
            dataclasses.replace(side, reference=new) if side.reference is old else side for side in self.sides
        ]
        return dataclasses.replace(self, sides=tuple(sides))

    @property
    def changed_defaults(self) -> list[str]:
        old = self.sides[0].outcome.defaults
        new = self.sides[-1].outcome.defaults
        return [name for name in new if name in old and old[name] != new[name]]
