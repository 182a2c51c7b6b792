"""Whether a finding is gone in a changed copy of the new release."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

from harness.cases.case import Case
from harness.checks.compiled import build, problem_of
from harness.checks.numerics.judge import Judgement
from harness.checks.numerics.topics import Topic
from harness.checks.numerics.trial import Trials
from harness.checks.performance.sampling import Sampler, Timed
from harness.checks.performance.statistics import Round
from harness.report.model import Finding
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.worker.process import Pool, Worker

_RUNS_IF_UNSTEADY = 16
"""A result that varies by itself can be right by luck, so it must be undone this many times in a row."""
_LEAST_RECURRENCES = 6
"""In as many runs. A rarer fault would often stay away whatever was undone."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """A finding, with what it takes to try it again."""

    finding: Finding
    ran: frozenset[str]
    topic: Topic | None = None
    timed: Timed | None = None
    compiled: tuple[Case, int] | None = None
    """The case whose kernels were compiled, and for which architecture."""
    unsteady: bool = False


def results_undone(suites: Suites, old: Worker, copy: Worker, subject: Subject) -> bool:
    trials = Trials(suites, [old, copy])
    return all(_undone_once(trials, subject) for _ in range(_RUNS_IF_UNSTEADY if subject.unsteady else 1))


def recurs(suites: Suites, old: Worker, new: Worker, subject: Subject) -> bool:
    """The control: whether an unsteady finding shows often enough for its absence to mean something."""
    trials = Trials(suites, [old, new])
    shown = (True for _ in range(_RUNS_IF_UNSTEADY) if not _undone_once(trials, subject))
    return sum(itertools.islice(shown, _LEAST_RECURRENCES)) == _LEAST_RECURRENCES


def _undone_once(trials: Trials, subject: Subject) -> bool:
    """Undone means that the copy does what the old release does, not merely something else."""
    assert subject.finding.case and subject.topic
    kind, aspect, detail = subject.topic
    trial = trials.run(Case.from_json(subject.finding.case), repeat=bool(detail))
    values, result = trial.results.get(("numerics", aspect, "")), trial.results.get((kind, aspect, detail))
    if detail and result is None:  # The copy lacks the fault, which counts if it ran as far as the old one.
        return values is not None and (
            values.new.state in ("right", "wrong") or (subject.finding.status == "regressed" and values.alike)
        )
    return result is not None and result.old is not None and _conduct(result.old) == _conduct(result.new)


def _conduct(side: Judgement) -> tuple[str, str]:
    """Half of a change often raises, so only the same error counts. Its numbers and paths may differ."""
    return side.state, re.sub(r"\S*[\d/]\S*", "", side.message) if side.state == "raised" else ""


def build_undone(pool: Pool, copy: Release, subject: Subject) -> bool:
    """The op's kernels compile and fit again, or this one's figure is nearer the old release's."""
    assert subject.compiled
    (case, architecture), measured = subject.compiled, subject.finding.measurement
    compiler = pool.worker(copy, compile_for=architecture)
    try:
        built = build([compiler], case)[0].kernels
    finally:
        compiler.stop()
    if not built or any(map(problem_of, built.values())):
        return False
    count = built.get(subject.finding.input_class, {}).get(measured.metric) if measured else None
    return not measured or (count is not None and abs(count - measured.old) < abs(count - measured.new))


def speed_undone(pool: Pool, old: Release, copy: Release, subjects: Sequence[Subject]) -> list[bool]:
    """One round of measurement, in which the copy must be nearer the old release than the new one was."""
    again: dict[int, Timed] = {}
    for subject in subjects:
        assert subject.timed and subject.finding.measurement
        was = subject.timed
        timed = again.setdefault(
            id(was), Timed(was.case, was.workload, was.aspect, was.thresholds, clocks=set())
        )
        # A GPU's launches are read from the same record as its device time.
        metric = subject.finding.measurement.metric
        timed.clocks |= {"device_time" if metric == "launches" else metric} & was.rounds.keys()
    Sampler(pool, old, copy, seed=0).round(list(again.values()))
    return [_nearer_old(subject.finding, again[id(subject.timed)]) for subject in subjects]


def _nearer_old(finding: Finding, again: Timed) -> bool:
    measured = finding.measurement
    assert measured
    if again.failure or not again.profiles:
        return False
    rounds: list[Round] = again.rounds.get(measured.metric, [])
    if rounds and measured.ratio:
        return rounds[0].effect() / math.log(measured.ratio) < 0.5
    count = again.profiles[1]["counts"].get(measured.metric)
    return count is not None and abs(count - measured.old) < abs(count - measured.new)


def is_testable(finding: Finding) -> bool:
    """One round can only tell a timing's two sides apart if they are far apart beside its noise."""
    measured = finding.measurement
    return (
        measured is None or measured.noise is None or abs(math.log(measured.ratio or 1)) > 6 * measured.noise
    )
