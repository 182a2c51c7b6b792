"""Runs a package's own pytest tests, in a worker where the release is already the one imported."""

import contextlib
import io
import math
import signal
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from _pytest.outcomes import Skipped

from harness.device.faults import CannotExecute
from harness.report.model import State
from harness.worker.call_trace import TRACE
from harness.worker.failures import classify, sendable
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import Message, ProgramEnded, RunTests, TestEvent, TestsChosen, TestState
from harness.worker.programs import sampling
from harness.worker.programs.recording import start_recorder
from harness.worker.session import Session

_MOST_IN_A_CALL = 2**21
_MOST_IN_A_TENSOR = 2**26
"""Elements. A test may make a larger tensor than it may pass on, since its call is then still recorded."""
_MOST_WORK = 1e11
_MOST_WORK_IN_A_SAMPLE = 3e9
_MOST_SECONDS_IN_A_SAMPLE = 10
"""For what torch itself computes, which the device does not count."""
_TOO_LARGE = "it is too large without a GPU; --full runs it"
_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")


class _CannotRun(Skipped):
    """Its text is the reason. A test that catches errors does not catch this."""


def run_tests(session: Session, request: RunTests, tell: Callable[[Message], None]) -> ProgramEnded:
    """`tell` is called as each test starts and ends, so that a crash names its test."""
    recorder = start_recorder(session.module, request.record)
    if request.saves_time:
        recorder.on_size = _limit(_MOST_IN_A_CALL)
        _limit_factories()
        _refuse_spawning()
    # Without the project's addopts, which may hand the tests to other processes.
    flags = ["-q", "--tb=line", "-o", "addopts=", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    with (
        session.as_on_a_gpu(),
        COVERAGE.active(),
        torch.autograd.set_multithreading_enabled(False),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        status = pytest.main([*request.arguments, *flags], plugins=[_Plugin(session, request, tell)])
    if status != pytest.ExitCode.USAGE_ERROR:
        return ProgramEnded()
    lines = [line.removeprefix("E ").strip() for line in said.getvalue().splitlines()]
    reasons = [line for line in lines if "error" in line.lower()]
    return ProgramEnded(sendable((reasons or ["pytest did not start"])[-1][:300]))


def _limit(most: int) -> Callable[[int], None]:
    def check(elements: int) -> None:
        if elements > most:
            raise _CannotRun(_TOO_LARGE)

    return check


def _limit_factories() -> None:
    check = _limit(_MOST_IN_A_TENSOR)

    def limited(factory: Callable[..., Any]) -> Callable[..., Any]:
        def create(*args: Any, **kwargs: Any) -> Any:
            shape = next(
                (each for each in (*args, kwargs.get("size")) if isinstance(each, list | tuple)), args
            )
            if str(kwargs.get("device")) != "meta":
                check(math.prod(size for size in shape if type(size) is int))
            return factory(*args, **kwargs)

        return create

    torch.utils._device._device_constructors()  # It is made once, and must hold torch's own.
    for name in _FACTORIES:
        setattr(torch, name, limited(getattr(torch, name)))


def _refuse_spawning() -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise _CannotRun("it starts a process for each GPU, and those would not get the CPU device")

    vars(torch.multiprocessing)["spawn"] = refuse


class _Plugin:
    def __init__(self, session: Session, request: RunTests, tell: Callable[[Message], None]) -> None:
        self.session = session
        self.request = request
        self.tell = tell
        self.is_sampled = False
        self.lines: list[tuple[str, int]] = []

    @pytest.hookimpl(trylast=True)  # After the user's own selection.
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        collected = len(items)
        if self.request.only is not None:
            only = set(self.request.only)
            items[:] = [item for item in items if item.nodeid in only]
        elif self.request.saves_time and sampling.is_large(items):
            self.is_sampled = True
            items[:] = sampling.sample(items)
        self.tell(TestsChosen(len(items), collected))
        done = set(self.request.skip)
        items[:] = [item for item in items if item.nodeid not in done]

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        """For any failure, in a test or in importing its file."""
        error = call.excinfo.value
        if call.when == "collect":
            error = error.__cause__ or error
        reason = self._why_not_here(error)
        first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
        state = TestState.CANNOT_RUN if reason else TestState.FAILED
        self.tell(TestEvent(node.nodeid, state, sendable((reason or first_line)[:300]), self.lines))

    def _why_not_here(self, error: BaseException | None) -> str:
        top = self.session.module.partition(".")[0]
        if TRACE.work_left < 0:
            return _TOO_LARGE
        while error is not None:
            if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] != top:
                return f"it needs the module {error.name}; install that beside kernel-harness"
            if isinstance(error, CannotExecute):
                return str(error)
            if isinstance(error, Exception) and error.__traceback__:
                failure = classify(error, self.session)
                if failure.state is State.GAP or failure.out_of_memory:
                    return failure.message
            error = error.__cause__
        return ""

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.tell(TestEvent(nodeid, TestState.STARTED))
        self.session.seed(0)  # Both releases get the same numbers, whatever ran before.
        TRACE.reset()
        COVERAGE.take()
        self.lines = []
        if self.request.saves_time:
            TRACE.work_left = _MOST_WORK_IN_A_SAMPLE if self.is_sampled else _MOST_WORK

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        def stop(*_: Any) -> None:
            raise _CannotRun(_TOO_LARGE)

        if self.is_sampled:
            signal.signal(signal.SIGVTALRM, stop)
            signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS_IN_A_SAMPLE)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        report = yield
        if report.when == "call":
            self.lines = COVERAGE.take()
        if call.excinfo and isinstance(call.excinfo.value, _CannotRun):
            self.tell(TestEvent(item.nodeid, TestState.CANNOT_RUN, str(call.excinfo.value)))
        elif report.failed or report.skipped or report.when == "call":
            self.tell(TestEvent(item.nodeid, TestState(report.outcome), lines=self.lines))
        return report
