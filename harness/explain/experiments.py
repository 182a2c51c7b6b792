"""Whether a finding is gone in a changed copy of the new release."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence

from harness.cases.case import Case
from harness.checks.compiled import build
from harness.checks.performance.sampling import Benchmark, Sampler
from harness.checks.performance.statistics import Round
from harness.common.errors import BrokenRelease, UsageError
from harness.judge.judgement import Judgement, Topic, values_of
from harness.model.finding import Finding, Measurement
from harness.model.states import State, Status
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.trial.execute import WorkerGroup
from harness.trial.run import run_trial
from harness.worker.process import Pool, Worker

_RUNS_IF_FLAKY = 16
"""A result that varies by itself can be right by luck, so it must be undone this many times in a row."""
_LEAST_RECURRENCES = 6
"""In as many runs. A rarer fault would often stay away whatever was undone."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """A finding, with what it takes to try it again."""

    finding: Finding
    ran: frozenset[str]
    topic: Topic | None = None
    benchmark: Benchmark | None = None
    compiled: Case | None = None
    """The case whose kernels were compiled."""
    flaky: bool = False
    in_script: Callable[[Release], bool] | None = None
    """Runs the user's script on a release, and says whether the finding is gone there."""


def undone_in(suites: Suites, old: Worker, release: Release, subjects: Sequence[Subject]) -> list[bool]:
    """For each finding, whether it is gone in this release. Either all are about speed, or none is."""
    copy = old.pool.worker(release)
    # One run of a script may decide several findings, such as all the kernels that do not compile.
    by_script = functools.cache(lambda experiment: experiment(release))

    def is_undone(subject: Subject) -> bool:
        if subject.in_script:
            return bool(by_script(subject.in_script))
        return build_undone(copy, subject) if subject.compiled else results_undone(suites, old, copy, subject)

    try:
        if subjects[0].benchmark:
            old.stop()
            return speed_undone(old.pool, old.release, release, subjects)
        return list(map(is_undone, subjects))
    except (BrokenRelease, UsageError):  # Half of a change seldom imports, or suits a shim.
        return [False] * len(subjects)
    finally:
        copy.stop()


def results_undone(suites: Suites, old: Worker, copy: Worker, subject: Subject) -> bool:
    group = WorkerGroup([old, copy])
    runs = _RUNS_IF_FLAKY if subject.flaky else 1
    return all(_undone_once(suites, group, subject) for _ in range(runs))


def recurs(suites: Suites, old: Worker, new: Worker, subject: Subject) -> bool:
    """The control: whether a flaky finding shows often enough for its absence to mean something."""
    group = WorkerGroup([old, new])
    shown = 0
    for _ in range(_RUNS_IF_FLAKY):
        if not _undone_once(suites, group, subject):
            shown += 1
        if shown == _LEAST_RECURRENCES:
            return True
    return False


def _undone_once(suites: Suites, group: WorkerGroup, subject: Subject) -> bool:
    """Undone means that the copy does what the old release does, not merely something else."""
    assert subject.finding.case and subject.topic
    topic = subject.topic
    trial = run_trial(
        suites,
        group,
        Case.from_json(subject.finding.case),
        repeat=bool(topic.detail),
        finds_old_bugs=False,
        known_steady=group.sides,
    )
    if not trial.results:  # A variant that both now get wrong has none.
        return trial.is_alike
    result = trial.results.get(topic)
    if result is not None:
        return result.old is not None and _conduct(result.old) == _conduct(result.new)
    # The copy lacks the fault, which counts if it ran as far as the old one.
    values = trial.results.get(values_of(topic.aspect))
    if values is None:
        return False
    if values.new.state in (State.RIGHT, State.WRONG):
        return True
    return subject.finding.status is Status.REGRESSED and values.alike


def _conduct(side: Judgement) -> tuple[State, str]:
    """Half of a change often raises, so only the same error counts. Its numbers and paths may differ."""
    if side.state is State.RAISED:
        return side.state, re.sub(r"\S*[\d/]\S*", "", side.message)
    return side.state, ""


def build_undone(copy: Worker, subject: Subject) -> bool:
    """The op's kernels compile and fit again, or this one's figure is nearer the old release's."""
    assert subject.compiled
    kernels = build([copy], subject.compiled)[0].kernels
    if not kernels or any(kernel.problem for kernel in kernels.values()):
        return False
    measured = subject.finding.measurement
    if measured is None:
        return True
    kernel = kernels.get(subject.finding.input_class)
    return kernel is not None and _count_is_nearer_old(kernel.resources.get(measured.metric), measured)


def speed_undone(pool: Pool, old: Release, copy: Release, subjects: Sequence[Subject]) -> list[bool]:
    """One round of measurement, in which the copy must be nearer the old release than the new one was."""
    repeats: dict[int, Benchmark] = {}
    for subject in subjects:
        assert subject.benchmark and subject.finding.measurement
        first = subject.benchmark
        fresh = Benchmark(first.case, first.workload, first.aspect, first.thresholds, clocks=set())
        repeat = repeats.setdefault(id(first), fresh)
        metric = subject.finding.measurement.metric
        if metric == "launches":
            metric = "device_time"  # A GPU's launches are read from the same record.
        if metric in first.rounds:
            repeat.clocks.add(metric)
    Sampler(pool, old, copy, seed=0).round(list(repeats.values()))
    return [_is_nearer_old(subject.finding, repeats[id(subject.benchmark)]) for subject in subjects]


def _is_nearer_old(finding: Finding, repeat: Benchmark) -> bool:
    measured = finding.measurement
    assert measured
    if repeat.failed or not repeat.profiles:
        return False
    rounds: list[Round] = repeat.rounds.get(measured.metric, [])
    if rounds and measured.ratio:
        return rounds[0].effect() / math.log(measured.ratio) < 0.5
    return _count_is_nearer_old(repeat.profiles[1].counts.get(measured.metric), measured)


def _count_is_nearer_old(count: float | None, measured: Measurement) -> bool:
    return count is not None and abs(count - measured.old) < abs(count - measured.new)


def is_testable(finding: Finding) -> bool:
    """One round can only tell a timing's two sides apart if they are far apart beside its noise."""
    measured = finding.measurement
    if measured is None or measured.noise is None:
        return True
    return abs(math.log(measured.ratio or 1)) > 6 * measured.noise
