"""Runs a package's own pytest tests, in a worker where the release is already the one imported."""

import ast
import contextlib
import functools
import gc
import hashlib
import inspect
import io
import itertools
import math
import os
import signal
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch
from _pytest.outcomes import Skipped

from harness.common import tracing
from harness.common.errors import first_line
from harness.device.faults import CannotExecute
from harness.model.states import State
from harness.worker.call_trace import TRACE
from harness.worker.failures import classify, message_of, sendable
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import Message, ProgramEnded, RunTests, TestEvent, TestsCollected, TestState
from harness.worker.programs.budget import Budget
from harness.worker.programs.functions_run import noting_functions
from harness.worker.programs.project_options import ProjectOptions
from harness.worker.programs.recording import start_recorder
from harness.worker.programs.tests_in_package import TestsInPackage
from harness.worker.programs.unreached import UnreachedTests
from harness.worker.session import Session

_MOST_IN_A_CALL = 2**21
_MOST_IN_A_TENSOR = 2**26
"""Elements. A test may make a larger tensor than it may pass on, since its call is then still recorded."""
_WORK_IN_A_SECOND = 1.5e9
_LEAST_WORK = 3e9
_MOST_WORK = 1e11
"""What one test may ask of the CPU device, in its own measure."""
_LEAST_SECONDS = 10.0
"""For all that one test does, since the device does not count what torch itself computes."""
_TOO_LARGE = "it is too large without a GPU; --full runs it"
_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_BY_WEIGHT = (TestState.STARTED, TestState.PASSED, TestState.SKIPPED, TestState.CANNOT_RUN, TestState.FAILED)
"""A test's set-up, call, subtests and teardown each have a state. The last in this order is the test's."""


class _CannotRun(Skipped):
    """Its text is the reason. A test that catches errors does not catch this."""


def run_tests(session: Session, request: RunTests, tell: Callable[[Message], None]) -> ProgramEnded:
    """`tell` is called as each test starts and ends, so that a crash names its test."""
    if request.imports_again:
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{session.module}.")]:
            del sys.modules[name]
    # A process that a test starts must find the same release, and leave it and the checkout as they were.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(session.root), os.environ.get("PYTHONPATH")])
    )
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    recorder = start_recorder(session.module, request.record)
    os.chdir(request.folder)
    sys.path.append(request.folder)  # As under `python -m pytest`, but behind the release.
    options = ProjectOptions(is_emulated=session.emulator is not None)
    unreached_tests = UnreachedTests(request)
    plugin = _Plugin(session, request, options, unreached_tests, tell)
    plugins = [options, unreached_tests, TestsInPackage(session.module), plugin]
    if request.saves_time:
        recorder.on_size = functools.partial(plugin.check_size, _MOST_IN_A_CALL)
        _limit_factories(functools.partial(plugin.check_size, _MOST_IN_A_TENSOR))
        _refuse_several_gpus()
    with (
        tempfile.TemporaryDirectory() as cache,
        COVERAGE.active(),
        torch.autograd.set_multithreading_enabled(False),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        flags = ["--tb=line", "-o", f"cache_dir={cache}", "--continue-on-collection-errors"]
        # The worker has imported some plugins already, which must not stop a project that forbids warnings.
        flags += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]
        status = pytest.main([*request.arguments, *flags], plugins=plugins)
    if status not in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        return ProgramEnded()
    lines = [line.removeprefix("E ").strip() for line in said.getvalue().splitlines()]
    reasons = [line for line in lines if "error" in line.lower()]
    return ProgramEnded(sendable((reasons or ["pytest ended with an error of its own"])[-1][:300]))


def _limit_factories(check: Callable[[int], None]) -> None:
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


def _refuse_several_gpus() -> None:
    stock = vars(torch.multiprocessing)["spawn"]

    def spawn(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
        if nprocs > 1:
            raise _CannotRun("it starts a process for each of several GPUs, and only one is emulated")
        return stock(fn, args, nprocs, *rest, **options)

    vars(torch.multiprocessing)["spawn"] = spawn


@functools.cache
def _digest(function: Any) -> str:
    """Of a test function's code, its decorators included."""
    try:
        code = ast.dump(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, TypeError, SyntaxError):
        return ""
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


class _Plugin:
    def __init__(
        self,
        session: Session,
        request: RunTests,
        options: ProjectOptions,
        unreached_tests: UnreachedTests,
        tell: Callable[[Message], None],
    ) -> None:
        self.session = session
        self.top = session.module.partition(".")[0]
        self.request = request
        self.options = options
        self.unreached_tests = unreached_tests
        self.tell = tell
        self.required = set(request.required)
        self.environment = _environment()
        self.budget: Budget | None = None
        self.seconds = math.inf
        self.event = TestEvent("", TestState.STARTED)
        """Of the test that is running, as far as it has come."""
        self.explanation = TestEvent("", TestState.STARTED)
        """What the exception behind the next report means."""

    def check_size(self, most: int, elements: int) -> None:
        """A test that the other release passed is not stopped: that would read as a regression."""
        if elements > most and self.event.test not in self.required:
            raise _CannotRun(_TOO_LARGE)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        """Tracing and collecting garbage would be most of the time that many parameter sets take."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with tracing.paused():
                return (yield)
        finally:
            gc.freeze()
            if was_collecting:
                gc.enable()

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Around the project's own selection.
    def pytest_collection_modifyitems(self, config: Any, items: list[Any]) -> Generator[None]:
        yield
        digests = {item.nodeid: _digest(getattr(item, "function", None)) for item in items}
        COVERAGE.take()  # What is left after that is from imports.
        folder = self.request.folder
        unreached = self.unreached_tests.unreached
        root = os.path.relpath(config.rootpath, folder)
        sets_environment = _environment() != self.environment
        self.tell(
            TestsCollected(digests, self.options.dropped, sets_environment, root, unreached, COVERAGE.take())
        )
        wanted = set(digests if self.request.only is None else self.request.only) - set(self.request.skip)
        items[:] = [item for item in items if item.nodeid in wanted]
        first = {Path(os.path.normpath(os.path.join(folder, file))) for file in self.request.first_files}
        items.sort(key=lambda item: item.path not in first)
        if self.request.saves_time and self.request.only is None:
            self.budget = Budget(items, sum(sum(each.values()) for each in unreached.values()))
            items[:] = self.budget.ordered(items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        """pytest's own loop takes a millisecond even for a test that is left out."""
        if self.budget is None or session.config.option.collectonly:
            return None
        for item, following in itertools.zip_longest(session.items, session.items[1:]):
            # The last of its file or class has fixtures to tear down.
            if following and following.parent is item.parent and self._seconds_for(item) is None:
                self.tell(TestEvent(item.nodeid, TestState.LEFT_OUT))
            else:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return True

    def _seconds_for(self, item: Any) -> float | None:
        """None if it is to be left out."""
        seconds = self.budget.seconds_for(item) if self.budget else math.inf
        return math.inf if item.nodeid in self.required else seconds

    def pytest_internalerror(self, excinfo: Any) -> None:
        print(f"Internal error: {excinfo.exconly()}", file=sys.stderr)

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self.tell(TestEvent(report.nodeid, TestState.SKIPPED))

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        if call.when == "collect":
            error = call.excinfo.value
            failure = self._explained(error.__cause__ or error)
            state = TestState.NOT_COLLECTED if failure.state is TestState.FAILED else failure.state
            self.tell(TestEvent(node.nodeid, state, failure.message, lacks_module=failure.lacks_module))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, Any]:
        seconds = self._seconds_for(item)
        self.seconds = seconds or 0.0
        self.event = TestEvent(item.nodeid, TestState.LEFT_OUT if seconds is None else TestState.STARTED)
        if seconds is not None:
            self.tell(self.event)
            self.session.seed(0)  # Both releases get the same numbers, whatever ran before.
        TRACE.reset()
        COVERAGE.take()
        if self.request.saves_time:
            TRACE.work_left = min(max(self.seconds * _WORK_IN_A_SECOND, _LEAST_WORK), _MOST_WORK)
        started = time.process_time()
        with noting_functions(self.session, self.event) if self.request.traces else contextlib.nullcontext():
            result = yield
        if seconds is not None:
            self.event.marks = COVERAGE.take()
            if self.budget:
                could_run = self.event.state is not TestState.CANNOT_RUN
                self.budget.charge(
                    item, time.process_time() - started, could_run, self.event.message == _TOO_LARGE
                )
        self.tell(self.event)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self.event.state is TestState.LEFT_OUT:
            pytest.skip()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        def stop(*_: Any) -> None:
            raise _CannotRun(_TOO_LARGE)

        if math.isfinite(self.seconds):
            signal.signal(signal.SIGVTALRM, stop)
            signal.setitimer(signal.ITIMER_VIRTUAL, max(self.seconds, _LEAST_SECONDS))
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, Any]:
        report = yield  # By its end, the errors of a unittest case are in `call` too.
        self.explanation = TestEvent("", TestState.FAILED)
        if call.excinfo and (report.failed or isinstance(call.excinfo.value, _CannotRun)):
            self.explanation = self._explained(call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        event = self.event
        is_subtest = hasattr(report, "context")
        if is_subtest and not report.skipped:
            event.subtests[sendable(report.head_line)] = report.passed and event.subtests.get(
                report.head_line, True
            )
        if report.failed or self.explanation.state is TestState.CANNOT_RUN:
            state, message = self.explanation.state, self.explanation.message
        elif report.skipped and not is_subtest:
            state, message = TestState.SKIPPED, ""
        elif report.passed and report.when == "call":
            state, message = TestState.PASSED, ""
        else:
            return
        if event.state is not TestState.LEFT_OUT and _BY_WEIGHT.index(state) > _BY_WEIGHT.index(event.state):
            event.state = state
            event.message = message
            event.lacks_module = self.explanation.lacks_module

    def _explained(self, error: BaseException) -> TestEvent:
        missing = self._missing_module(error)
        reason = (
            f"it needs the module {missing}; install that beside kernel-harness"
            if missing
            else self._why_not_here(error)
        )
        if reason:
            return TestEvent("", TestState.CANNOT_RUN, sendable(reason[:300]), lacks_module=bool(missing))
        message = f"{type(error).__name__}: {first_line(message_of(error))}".removesuffix(": ")
        return TestEvent("", TestState.FAILED, sendable(message[:300]))

    def _missing_module(self, error: BaseException | None) -> str:
        while error is not None:
            if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] != self.top:
                return str(error.name)
            error = error.__cause__
        return ""

    def _why_not_here(self, error: BaseException | None) -> str:
        if TRACE.work_left < 0:
            return _TOO_LARGE
        if error and self.request.tolerates_lost_names and self._is_lost_name(error):
            lost = first_line(message_of(error))
            return f"it uses a name that the new release no longer has ({lost})"
        while error is not None:
            if isinstance(error, CannotExecute | _CannotRun):
                return str(error)
            if isinstance(error, Exception) and error.__traceback__:
                failure = classify(error, self.session)
                if failure.state is State.GAP or failure.out_of_memory:
                    return failure.message
            error = error.__cause__
        return ""

    def _is_lost_name(self, error: BaseException | None) -> bool:
        """Whether the test itself asked one of the package's modules for it. The API check judges that."""
        if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
            module = error.obj.__name__
        elif isinstance(error, ImportError):
            module = str(error.name)
        else:
            return False
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        return module.partition(".")[0] == self.top and not any(map(self.session.owns, files))
