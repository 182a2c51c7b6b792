"""Tries a project's tests as a gate would run them: what they need, how many work, and how long they take."""

import collections
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.errors import BrokenRelease
from harness.files import read_toml
from harness.programs.pytest_run import TestRun
from harness.report.formatting import counted, listed
from harness.targets.dependencies import SHARED
from harness.targets.release import Release
from harness.targets.resolving import applicable
from harness.worker.messages import Options, RunTests, TestState
from harness.worker.process import Pool

_SECONDS = 45.0
_MOST_TRIED = 20
_MOST_INSTALLS = 4
_TESTS_OF_A_FUNCTION = 5
"""About as many parameter sets as a gate runs of one."""
_MISSING = re.compile(r"(?:needs the module|No module named) '?(\w+)")


@dataclass(frozen=True)
class Trial:
    release: Release
    requires: list[str]
    """What the project declares for development, and its tests or its import were seen to need."""
    paths: list[str]
    """Those that hold tests which can be collected."""
    notes: list[str]


def try_tests(
    paths: list[str], install: Callable[[list[str]], Release], pool: Pool, progress: Callable[[str], None]
) -> Trial:
    """`install` gives the project with these further requirements."""
    requires: list[str] = []
    for _ in range(_MOST_INSTALLS):
        release = install(requires)
        request = RunTests(paths, os.getcwd(), saves_time=pool.device == "cpu" and release.wants_cuda)
        run = TestRun(pool.worker(release, Options(runs_programs=True)), request, lambda _: None)
        progress("collecting the tests")
        began = time.monotonic()
        broken = _collect(run)
        problems = [broken] if broken else [each.message for each in run.events.values()]
        missing = {name for text in problems for name in _MISSING.findall(text)}
        more = sorted(
            {str(need) for need in _declared(release) if missing & _modules_of(need)} - set(requires)
        )
        if not more:
            break
        requires += more
    if broken:
        return Trial(release, requires, paths, [broken])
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
    return Trial(release, requires, usable, notes)


def _collect(run: TestRun) -> str:
    """Why the package does not import, if so."""
    try:
        run.worker.ready()
    except BrokenRelease as broken:
        return str(broken)
    run.run(only=[])
    run.worker.stop()
    return ""


def _declared(release: Release) -> Iterator[Requirement]:
    """In any extra, dependency group or requirements file. A guessed name could be anyone's package."""
    texts = [re.sub(r";.*\bextra\b.*", "", each) for each in release.requires]
    if Path("pyproject.toml").is_file():
        groups = read_toml(Path("pyproject.toml")).get("dependency-groups", {})
        texts += [each for group in groups.values() for each in group if isinstance(each, str)]
    for pattern in ("*requirements*.txt", "requirements/*.txt", "test*/*requirements*.txt"):
        texts += [
            line.partition(" #")[0]
            for file in Path().glob(pattern)
            for line in file.read_text("utf-8-sig", "replace").splitlines()
        ]
    first: dict[str, Requirement] = {}
    for need in applicable(texts):
        first.setdefault(canonicalize_name(need.name), need)
    return (need for name, need in first.items() if name not in SHARED)


def _modules_of(need: Requirement) -> set[str]:
    """The names that a package is likely to be imported by."""
    name = canonicalize_name(need.name).replace("-", "_")
    return {name, re.sub(r"^py(thon_)?|_py(thon)?$", "", name)}


def _collection_notes(run: TestRun) -> Iterator[str]:
    functions = {test.partition("[")[0] for test in run.collected}
    yield f"{counted(len(functions), 'test function')} can be collected"
    if run.problem:
        yield f"pytest did not finish collecting: {run.problem}"
    by_reason = collections.defaultdict(list)
    for event in run.events.values():
        if event.state in (TestState.NOT_COLLECTED, TestState.CANNOT_RUN):
            by_reason[event.message].append(event.test)
    for reason, files in sorted(by_reason.items(), key=lambda item: -len(item[1]))[:3]:
        yield f"{listed(files, 2)} cannot: {reason}"
    if any(_MISSING.search(reason) for reason in by_reason):
        yield "add what they need to `requires` in [tool.harness]"


def _sample_notes(collected: TestRun, collecting: float, progress: Callable[[str], None]) -> Iterator[str]:
    """From the first parameter set of a few functions. `collecting` is how long pytest takes to start."""
    firsts = list({test.partition("[")[0]: test for test in reversed(collected.collected)}.values())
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
        yield f"{failed.test} {failed.state}: {failed.message}"
    start, each = starts[0] - began, (time.monotonic() - starts[0]) / tried * _TESTS_OF_A_FUNCTION
    yield (
        f"a gate runs those that a change reaches, and then varies their calls. Its tests take about "
        f"{_duration(start + each)} for one function, and {_duration(start + each * len(firsts))} for all"
    )


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
