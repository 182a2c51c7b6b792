"""What a report holds. `report.json` and its JSON Schema are both derived from these classes."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

SCHEMA = 1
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


class Kind(StrEnum):
    NUMERICS = "numerics"
    MEMORY = "memory"
    PERFORMANCE = "performance"
    API = "api"


class Status(StrEnum):
    REGRESSED = "regressed"
    FIXED = "fixed"
    PRE_EXISTING = "pre-existing"
    CHANGED = "changed"
    SAME = "same"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    NOT_CHECKED = "not-checked"


class Verdict(StrEnum):
    REGRESSED = "regressed"
    CLEAN = "clean"
    INCOMPLETE = "incomplete"


class State(StrEnum):
    """What one release did with one pass of one case."""

    RIGHT = "right"
    WRONG = "wrong"
    RETURNED = "returned"  # Not judged yet, so never in a report.
    REFUSED = "refused"  # The release itself raised an error about its input.
    RAISED = "raised"  # Any other exception.
    CRASHED = "crashed"
    HUNG = "hung"
    UNSUPPORTED = "unsupported"  # The binding says that the release lacks this.
    GAP = "gap"  # This machine cannot run it.
    SKIPPED = "skipped"  # A backward pass whose forward pass did not return, or that has nothing to do.


class Fault(StrEnum):
    """What a call can do wrong besides returning wrong values. The words are part of finding ids."""

    READS_OUTSIDE = "reads out of bounds"
    WRITES_OUTSIDE = "writes out of bounds"
    READS_UNINITIALISED = "reads uninitialised memory"
    OVERWRITES = "overwrites its input"
    CHANGES_SETTINGS = "changes torch's global settings"
    RACE = "has a race"
    DIVERGENT_BARRIER = "has a barrier that not every thread reaches"
    FALSE_HINT = "gives the compiler a false hint"
    FLAKY = "varies from run to run"
    GRAPH_BREAK = "breaks the graph"
    WRONG_FAKE = "has a wrong fake implementation"

    @property
    def kind(self) -> Kind:
        if self in (Fault.CHANGES_SETTINGS, Fault.FLAKY, Fault.GRAPH_BREAK, Fault.WRONG_FAKE):
            return Kind.NUMERICS
        return Kind.MEMORY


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


@dataclass(frozen=True)
class Target:
    package: str
    label: str
    version: str = ""
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of torch, Triton and numpy that its worker ran on."""
    shims: list[str] = field(default_factory=list)
    broken: str = ""
    """Why it does not build or import."""
    fingerprint: str = ""
    """Of its Python source, in a shard's report."""


@dataclass(frozen=True)
class FileChange:
    path: str
    change: Literal["added", "removed", "changed"]
    symbols: list[str] = field(default_factory=list)
    noise: str = ""
    """Why it cannot change behaviour: a version bump, packaging, or comments and formatting."""


@dataclass(frozen=True)
class Source:
    files: list[FileChange] = field(default_factory=list)
    requirements: list[str] = field(default_factory=list)
    """Changes to the dependencies and to the Python requirement, in words."""
    elsewhere: int = 0
    """How many more files changed, outside the modules that the suite says matter."""


@dataclass(frozen=True)
class Run:
    """How the report was made."""

    harness: str = ""
    started: str = ""
    seconds: float = 0.0
    python: str = ""
    platform: str = ""
    device: str = ""
    device_name: str = ""
    seed: int = 0
    cases: int = 0
    budget: float | None = None
    checks: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    shard: list[int] = field(default_factory=list)
    """[K, N] for one shard of a run."""
    ceilings: dict[str, float] = field(default_factory=dict)
    """The card's measured bytes a second, and operations a second by dtype."""
    reused: int = 0
    """How many of the old release's outcomes came from an earlier run."""
    card: str = ""
    """The GPU that the CPU answered as, if any kernel ran without one."""
    stages: dict[str, float] = field(default_factory=dict)
    """The seconds that each stage took, in order."""
    interrupted: bool = False


@dataclass(frozen=True)
class Unchecked:
    """Changed statements of one function, or a whole file, that no case with a judged result has checked."""

    file: str
    symbol: str
    lines: list[int]
    """In the new release: the first of each statement. None for a file whose lines cannot be counted."""
    advice: str = ""


@dataclass(frozen=True)
class StepDifference:
    """Of the value that is nearest its limit in one optimizer step. All three are relative distances."""

    step: int
    difference: float
    noise: float
    """How far one rounding moved the old release's run."""
    allowed: float


@dataclass(frozen=True)
class ScriptRun:
    """A script that ran on both releases."""

    name: str
    runs: int
    """How many times it was run, apart from the search for causes."""
    steps: int = 0
    was_stopped: bool = False
    """Whether it had more optimizer steps to go."""
    calls: int = 0
    launches: int = 0
    values: int = 0
    limit: str = ""
    """Why its runs cannot show that it is safe, if so."""
    ran_eagerly: bool = False
    """Whether it uses `torch.compile`, which was off."""
    differences: list[StepDifference] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    """Both are for the old and the new release, on a GPU."""


@dataclass(frozen=True)
class Program:
    """The scripts that were run, or whose recorded calls were checked."""

    names: list[str]
    calls: dict[str, str]
    """Where each op is first called, as `train.py:12`."""
    is_whole: bool = True
    """False if a script stopped early."""
    unchecked: list[str] = field(default_factory=list)
    """What the scripts use of the package that neither their runs nor their recorded calls could show."""
    changed: list[str] = field(default_factory=list)
    """The ops that give other results for the scripts' own calls, beyond rounding, be they right or wrong."""
    runs: list[ScriptRun] = field(default_factory=list)
    is_the_question: bool = False
    """Whether the reader asked about these scripts, and not about the whole change."""


@dataclass(frozen=True)
class Report:
    schema: int
    package: str
    verdict: Verdict
    findings: list[Finding]
    new: Target
    old: Target | None = None
    """Null when one target was checked against the oracles alone."""
    run: Run = field(default_factory=Run)
    source: Source | None = None
    uncovered: list[str] = field(default_factory=list)
    """Public functions that no op ran."""
    notices: list[str] = field(default_factory=list)
    """What the reader must know before trusting the verdict."""
    unfinished: list[str] = field(default_factory=list)
    """Work that was planned and did not run."""
    unchanged: list[str] = field(default_factory=list)
    """Ops that run no changed code, and so got one case for each class and no timing."""
    program: Program | None = None
    changed_lines: int | None = None
    """How many statements the new release changed. Null unless numerics were checked on two releases."""
    unchecked: list[Unchecked] = field(default_factory=list)
    unreached_tests: int = 0
    """How many of the project's test functions were left out, since the change cannot reach them."""
    reaches_nothing: bool = False
    """Whether no test and no op was run, since the change can reach none."""
