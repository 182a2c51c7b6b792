"""A package's existing tests, run against both releases."""

from collections.abc import Sequence
from pathlib import Path

from harness.report.model import Finding, Kind, Status, finding_id
from harness.worker.messages import RunTests, TestEvent, TestState
from harness.worker.process import Worker, WorkerFailed

_WAIT = 300.0
"""For one test."""
_Events = dict[str, TestEvent]


def compare_tests(workers: Sequence[Worker], path: Path) -> list[Finding]:
    runs = [_run_tests(worker, path) for worker in workers]
    findings = []
    for test in runs[0] | runs[-1]:
        new = _outcome(runs[-1], test)
        old = _outcome(runs[0], test).state if len(runs) == 2 else None
        status = _status(old, new.state)
        summary = f"{new.state}: {new.message}" if new.message else str(new.state)
        if old not in (None, new.state):
            summary += f" (before: {old})"
        findings.append(
            Finding(
                # An id must tell apart tests whose names differ only in punctuation.
                f"{finding_id(Kind.NUMERICS, 'test')}.{test}",
                Kind.NUMERICS,
                test,
                "test",
                "",
                status,
                summary,
                cases=int(TestState.PASSED in (old, new.state)),
                expected_gap=status is Status.NOT_CHECKED,
            )
        )
    return findings


def _run_tests(worker: Worker, path: Path) -> _Events:
    """The last event of each test. After a crash, a fresh worker runs the tests that are left."""
    events: _Events = {}
    while True:
        worker.send(RunTests(str(path.resolve()), skip=list(events)))
        try:
            while isinstance(event := worker.next_message(_WAIT), TestEvent):
                events[event.test] = event
        except WorkerFailed as failed:
            running = [test for test, event in events.items() if event.state is TestState.STARTED]
            blamed = running[0] if running else path.name
            events[blamed] = TestEvent(blamed, TestState.FAILED, failed.failure.message)
            if running:
                continue
        worker.stop()  # Tests leave their imports and their patches behind.
        return events


def _outcome(events: _Events, test: str) -> TestEvent:
    """A file that failed to import stands for the tests in it."""
    event = events.get(test) or events.get(test.split("::")[0])
    if event:
        return event
    if any(name.startswith(f"{test}::") for name in events):
        return TestEvent(test, TestState.PASSED)  # A file whose tests were collected.
    return TestEvent(test, TestState.MISSING)


def _status(old: TestState | None, new: TestState) -> Status:
    if new is TestState.FAILED:
        return Status.PRE_EXISTING if old is TestState.FAILED else Status.REGRESSED
    if new is TestState.PASSED:
        return Status.FIXED if old is TestState.FAILED else Status.SAME
    return Status.REGRESSED if old is TestState.PASSED else Status.NOT_CHECKED
