"""A finding: what was seen of one op, pass and input class on both releases, with its evidence and cause."""

import re
from dataclasses import dataclass, field
from typing import Any

from harness.model.states import Fault, Kind, State, Status

MIXED = "several classes mixed"
"""The input class of cases that vary several things at once."""
NOT_REPLAYED = "call"
"""The aspect of a finding about a program's call that could not be recorded, or made again."""
TEST = "test"
"""The aspect of a finding about one of the package's own tests, whose name is in `op`."""
REMOVED_TEST = "removed"
"""The input class of a finding about a test of the base's that the change removed or switched off."""
USED = "use"
"""The aspect of an API break that hits a recorded program."""
ENDING = "ending"
"""The aspect of a finding about how a script ends."""
COMPILING = "compiling"
"""The aspect of a finding about a kernel of a script's that no longer compiles."""
PLAIN_ERROR = 0.05
"""A relative error that no reader takes for rounding."""


@dataclass(frozen=True)
class Step:
    """The output that is furthest out after one step of a stateful op."""

    state: State
    error: float | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Element:
    """The element of an output that is furthest past its tolerance. Null stands for NaN or infinity."""

    index: list[int]
    actual: float | None
    expected: float | None
    tolerance: float | None


@dataclass(frozen=True)
class Evidence:
    """What one release did on a finding's case."""

    state: State
    message: str = ""
    output: str = ""
    """The first output or gradient that is wrong, or else the one nearest its tolerance."""
    error: float | None = None
    """The largest error over the largest true value; null where it is not finite."""
    tolerance: float | None = None
    """On the same scale, for the element that is nearest its tolerance or furthest past it."""
    error_map: list[list[float]] = field(default_factory=list)
    """Where that output is wrong: the share of wrong elements in each cell of a coarse grid."""
    steps: list[Step] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)
    """What the package chose for the options that the case left out."""
    element: Element | None = None
    fault: Fault | None = None
    exception: str = ""
    """The type of the error, if it raised or refused."""


@dataclass(frozen=True)
class Cause:
    """A hunk of the source diff."""

    file: str
    symbol: str
    line: int = 0
    """In the new release."""
    diff: str = ""
    proven: bool = False
    """Whether undoing the finding's hunks was seen to undo the finding."""


@dataclass(frozen=True)
class Measurement:
    """One metric of one workload. Times are seconds; the ratio is new over old."""

    metric: str
    old: float
    new: float
    threshold: float | None = None
    """Null for a figure that is shown and not judged."""
    ratio: float | None = None
    interval: list[float] = field(default_factory=list)
    confidence: float | None = None
    """Of all the run's intervals together. That of a figure which is `same` holds by itself."""
    noise: float | None = None
    """How far the old release differed from itself, from one process to another."""
    floor: float | None = None
    """The least time that this card's memory or arithmetic allows."""
    paired: bool = True
    samples: dict[str, list[list[float]]] = field(default_factory=dict)
    """By side (old, new, and control for the old release again), then by round."""
    same_launches: bool = False
    """Whether the verdict rests on both releases running the same kernels with the same launches."""


@dataclass(frozen=True)
class Finding:
    id: str
    """Stable across runs."""
    kind: Kind
    op: str
    aspect: str
    input_class: str
    """For a performance finding, the workload."""
    status: Status
    summary: str
    cause: list[Cause] = field(default_factory=list)
    cases: int = 0
    """How many cases had the power to fail."""
    case: dict[str, Any] | None = None
    """The smallest case that shows it, as `harness replay` reads it."""
    case_text: str = ""
    old: Evidence | None = None
    new: Evidence | None = None
    measurement: Measurement | None = None
    expected_gap: bool = False
    """Not checked for a reason that is known beforehand, which does not make the run incomplete."""
    warning: str = ""
    """Why this is not the plain good or bad news that its status suggests."""
    waived: str = ""
    """Why this regression does not fail a gate."""
    reproducer: str = ""
    """A script beside the report."""
    place: str = ""
    """Only for a finding from running a user's script on both releases: where it began, as `train.py:12`."""
    step: int | None = None
    """The optimizer step in which it began, from 1."""


def finding_id(kind: Kind, *parts: str) -> str:
    return ".".join(re.sub(r"[^\w.]+", "-", part).strip("-") for part in (kind, *parts) if part)
