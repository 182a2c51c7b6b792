"""Runs a reproducer before it is offered: it must fail as the finding says, and only on the bad release."""

import contextlib
from collections.abc import Iterator, Sequence

from harness.model.finding import Evidence, Finding
from harness.model.states import State, Status
from harness.targets.release import Release
from harness.worker.messages import Ran, RunReproducer, WorkerOptions
from harness.worker.outcome import PassResult
from harness.worker.process import Pool, Worker, WorkerFailed

_WAIT = 120.0
_WAIT_FOR_A_HANG = 5.0
"""The search has waited in full already. This only rules out a script that ends at once."""


@contextlib.contextmanager
def fresh_workers(pool: Pool, releases: Sequence[Release]) -> Iterator[list[Worker]]:
    """Those of the search hold whatever its calls left behind. These start when they are first asked."""
    workers = [pool.worker(release, WorkerOptions(imports_only_the_package=True)) for release in releases]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.stop()


def reproduces(workers: Sequence[Worker], finding: Finding, script: str) -> bool:
    """`workers` hold the old release and the new one, or one alone."""
    bad, good = (0, -1) if finding.status is Status.FIXED else (-1, 0)
    wrong, other = ((finding.old, finding.new)[side] for side in (bad, good))
    assert wrong
    # A script that fails on any release shows a mistake of its own, and not the bug.
    has_control = len(workers) == 2 and other is not None and other.state is State.RIGHT
    asked = [workers[bad], workers[good]] if has_control else [workers[bad]]
    for worker in asked:
        worker.start()
    for worker in asked:
        worker.send(RunReproducer(script))
    is_hang = wrong.state is State.HUNG
    first = _result(asked[0], _WAIT_FOR_A_HANG if is_hang else _WAIT)
    controls = [_result(worker, _WAIT) for worker in asked[1:]]
    return shows(first, wrong) and not any(shows(each, wrong) for each in controls)


def shows(run: PassResult, wrong: Evidence) -> bool:
    """Whether a script failed in the way that this evidence describes."""
    exception = run.failure.exception if run.failure else ""
    if wrong.state in (State.HUNG, State.CRASHED):
        return run.state is wrong.state
    if wrong.state is State.WRONG:
        return exception == "AssertionError" or wrong.fault in run.faults
    return bool(exception) and wrong.exception in ("", exception)


def _result(worker: Worker, seconds: float) -> PassResult:
    try:
        return worker.receive(Ran, seconds).outcome.forward
    except WorkerFailed as failed:
        return PassResult.failed(failed.failure)
