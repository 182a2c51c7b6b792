"""A report: the findings of one run, with what was compared, how, and what was left unchecked."""

from dataclasses import dataclass, field
from typing import Literal

from harness.model.finding import Finding
from harness.model.states import Verdict

SCHEMA = 1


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
