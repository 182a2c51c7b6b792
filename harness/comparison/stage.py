"""What a stage of a comparison is given, and what it gives back."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from harness.changes.coverage import Coverage
from harness.changes.marks import Mark
from harness.checks.performance.sampling import Benchmark
from harness.checks.scripts.findings import ScriptFinding
from harness.common.progress import Progress
from harness.comparison.plan import Plan
from harness.model.finding import Cause, Finding
from harness.model.report import ScriptRun, Source, Target, Unchecked
from harness.recording.model import Recording
from harness.search.op_result import OpResult
from harness.targets.release import Release
from harness.worker.process import Pool, Worker


@dataclass(frozen=True)
class Context:
    """What stays the same from stage to stage."""

    plan: Plan
    pool: Pool
    progress: Progress
    deadline: float
    until_the_end: ExitStack = field(default_factory=ExitStack)
    """For what a stage leaves for later ones, such as a folder."""

    def share_of_budget(self, share: float) -> float:
        """The deadline of a stage that may take this share of the time that is left."""
        now = time.monotonic()
        return now + share * (self.deadline - now)


@dataclass(frozen=True)
class Results:
    """What the stages so far have found. A stage returns a copy with its own part filled in."""

    targets: tuple[Target, ...]
    releases: tuple[Release, ...] = ()
    """Those that installed; none if the new one did not."""
    workers: tuple[Worker, ...] = ()
    """Of the releases that import; none if the new one does not."""
    source: Source | None = None
    changed: Coverage | None = None
    marks: frozenset[Mark] = frozenset()
    """What was seen of the change in a test or a case with a judged result."""
    unchecked: tuple[Unchecked, ...] | None = None
    """None until every test and case has had its turn."""
    recording: Recording | None = None
    script_runs: tuple[ScriptRun, ...] = ()
    from_scripts: tuple[ScriptFinding, ...] = ()
    """What running the scripts on both releases showed."""
    unreached_tests: int = 0
    """The test functions that were left out, since the change cannot reach them."""
    reaches_no_test: bool = False
    defers_tests: bool = False
    """Whether only the tests nearest to the change ran, of those that can reach it."""
    cached_tests: int = 0
    """The results on the old release that came from the cache."""
    searches: tuple[OpResult, ...] = ()
    reused: int = 0
    uncovered: tuple[str, ...] = ()
    compiled: tuple[Finding, ...] = ()
    benchmarks: tuple[Benchmark, ...] = ()
    ceilings: dict[str, float] = field(default_factory=dict)
    causes: dict[str, list[Cause]] = field(default_factory=dict)
    """By finding id."""
    scripts: dict[str, str] = field(default_factory=dict)
    """Reproducers, by finding id."""
    findings: tuple[Finding, ...] = ()
    """Those of the API and of the programs."""
    notices: tuple[str, ...] = ()
    unfinished: tuple[str, ...] = ()

    @property
    def share_source(self) -> bool:
        """Whether there are two releases of one package, whose code is to be compared."""
        is_one_package = len(self.releases) == 2 and self.targets[0].package == self.targets[1].package
        return is_one_package and not self.releases[0].is_toolchain

    @property
    def paired(self) -> bool:
        return len(self.workers) == 2

    @property
    def unchanged(self) -> list[str]:
        """The ops that got a short pass."""
        return [each.op for each in self.searches if each.short_pass and each.ran and not each.unvisited]


def must_stop(plan: Plan, results: Results) -> bool:
    """Whether `--fail-fast` has what it was waiting for."""
    return plan.request.fail_fast and has_failed(plan, results)


def has_failed(plan: Plan, results: Results) -> bool:
    found = [
        *results.findings,
        *results.compiled,
        # Until its call has been searched, a value that changed may have been fixed.
        *(each.finding for each in results.from_scripts if not each.is_a_value),
        *(each for search in results.searches for each in search.findings),
    ]
    return any(plan.fails(results.targets[-1].version, each) for each in found)


Stage = Callable[[Context, Results], Results]


class Interrupted(KeyboardInterrupt):
    """Raised by a stage that was interrupted and has something to show."""

    def __init__(self, results: Results) -> None:
        self.results = results
