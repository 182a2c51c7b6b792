"""Tries a project's tests as a gate would run them: what they need, how many work, and how long they take."""

import collections
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness.common.errors import BrokenRelease, HarnessError, first_line
from harness.programs.pytest_run import TestRun
from harness.report.formatting import counted, listed
from harness.scaffold.requirements import MISSING, amended
from harness.targets.extensions import building
from harness.targets.install import Installer
from harness.targets.release import Release
from harness.targets.spec import Spec
from harness.worker.messages import RunTests, TestState, WorkerOptions
from harness.worker.process import Pool

_SECONDS = 45.0
_MOST_TRIED = 20
_MOST_INSTALLS = 6
_TESTS_OF_A_FUNCTION = 5
"""About as many parameter sets as a gate runs of one."""


@dataclass(frozen=True)
class TestSample:
    release: Release
    requires: list[str]
    """What its tests or its import were seen to need: development dependencies, or an older library."""
    paths: list[str]
    """Those that hold tests which can be collected."""
    notes: list[str]


def try_tests(
    paths: list[str], installer: Installer, spec: Spec, pool: Pool, progress: Callable[[str], None]
) -> TestSample:
    requires: list[str] = []
    release = installer.install(spec)
    for attempt in range(_MOST_INSTALLS):
        request = RunTests(paths, os.getcwd(), saves_time=pool.device == "cpu" and release.wants_cuda)
        # A large extension takes many minutes to build, and is left to the first gate.
        worker = pool.worker(replace(release, build_limit=_SECONDS), WorkerOptions(runs_programs=True))
        run = TestRun(worker, request, lambda _: None)
        progress("collecting the tests")
        began = time.monotonic()
        broken = _collect(run)
        problems = [broken] if broken else [run.problem, *(each.message for each in run.events.values())]
        following = amended(requires, problems, release, installer.index)
        if following == requires or attempt + 1 == _MOST_INSTALLS:
            break
        try:
            release = installer.install(spec, requires=following)
        except HarnessError as error:  # They do not go with what the project itself asks for.
            progress(first_line(str(error)))
            break
        requires = following
    if broken:
        return TestSample(release, requires, paths, [broken])
    usable = [
        path
        for path in paths
        if any(
            Path(run.root, test.partition("::")[0]).resolve().is_relative_to(Path(path).resolve())
            for test in run.collected
        )
    ]
    notes = list(_collection_notes(run)) if paths else []
    if usable:
        notes += _sample_notes(run, time.monotonic() - began, progress)
    return TestSample(release, requires, usable, notes)


def _collect(run: TestRun) -> str:
    """Why the package does not import, if so."""
    try:
        run.worker.ready()
    except BrokenRelease as broken:
        return str(broken)
    run.run(only=[])
    run.worker.stop()
    return ""


def _collection_notes(run: TestRun) -> Iterator[str]:
    yield f"{counted(len(run.by_function(run.collected)), 'test function')} can be collected"
    if run.problem:
        yield f"pytest did not finish collecting: {run.problem}"
    by_reason = collections.defaultdict(list)
    for event in run.events.values():
        if event.state in (TestState.NOT_COLLECTED, TestState.CANNOT_RUN):
            by_reason[event.message].append(event.test)
    for reason, files in sorted(by_reason.items(), key=lambda item: -len(item[1]))[:3]:
        yield f"{listed(files, 2)} cannot: {reason}"
    if any(MISSING.search(reason) for reason in by_reason):
        yield "add what they need to `requires` in [tool.harness]"


def _sample_notes(collected: TestRun, collecting: float, progress: Callable[[str], None]) -> Iterator[str]:
    """From the first parameter set of a few functions. `collecting` is how long pytest takes to start."""
    firsts = [alike[0] for alike in collected.by_function(collected.collected)]
    sample = random.Random(0).sample(firsts, min(len(firsts), _MOST_TRIED))
    starts: list[float] = []

    def note_start(step: str) -> None:
        progress(f"trying {step}")
        starts.append(time.monotonic())

    began = time.monotonic()
    run = TestRun(collected.worker, collected.request, note_start, began + collecting + _SECONDS)
    run.run(only=sample)
    states = collections.Counter(run.state(test) for test in sample if test in run.events)
    del states[TestState.STARTED]
    tried = states.total()
    if not tried:
        yield f"no test ended within {_SECONDS:.0f} s. Give a gate a --budget"
        return
    yield f"of {tried} that were tried, " + ", ".join(
        f"{count} {state}" for state, count in states.most_common()
    )
    failed = next(
        (run.events[test] for test in sample if run.state(test) in (TestState.FAILED, TestState.CANNOT_RUN)),
        None,
    )
    if failed:
        message = failed.message.replace(building.WAY_OUT, "The first gate builds it")
        yield f"{failed.test} {failed.state}: {message}"
    start = starts[0] - began
    durations = [end - begin for begin, end in itertools.pairwise([*starts, time.monotonic()])]
    if collected.worker.release.builds_cuda():  # The slowest has waited for the build, which is then cached.
        durations = sorted(durations)[:-1] or durations
    each = statistics.fmean(durations) * _TESTS_OF_A_FUNCTION
    yield (
        f"a gate runs those that a change reaches, and then varies their calls. Its tests take about "
        f"{_duration(start + each)} for one function, and {_duration(start + each * len(firsts))} for all"
    )


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
