"""A worker's life: import the release, then answer requests until the main process hangs up."""

import contextlib
import gc
import importlib
import math
import signal
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import assert_never

import torch

from harness.cases import modes
from harness.common.errors import UsageError
from harness.device.faults import DeviceUnavailable
from harness.recording.attributes import first_missing
from harness.recording.uses import problem_with
from harness.suite.loading import Suites, load_suites
from harness.worker import gpu, launches, memory_limit, messages, wire
from harness.worker.api import describe_module
from harness.worker.calls import run_case
from harness.worker.cpu_affinity import CpuAffinity
from harness.worker.deep import run_deep
from harness.worker.direct_call import describe_call
from harness.worker.failures import HAS_TRITON, classify, import_failure, sendable
from harness.worker.outcome import Outcome
from harness.worker.production import run_at_production_size
from harness.worker.programs.scripts import run_script
from harness.worker.reproducing import run_reproducer
from harness.worker.session import Session
from harness.worker.startup import start_session
from harness.worker.timing import LoadedWorkload


def preload(suites: Sequence[Path]) -> Suites:
    """Runs once, in the launcher, so that no worker pays for it."""
    loaded = load_suites(suites)
    if HAS_TRITON:
        import triton

        importlib.import_module("harness.worker.emulation")

        # A hash of Triton's whole library, which each worker's first compilation would take.
        getattr(triton.runtime.cache, "triton_key", str)()
        with contextlib.suppress(ImportError):  # Triton imports these on a process's first launch.
            importlib.import_module("triton.tools.tensor_descriptor")
            importlib.import_module("triton.experimental.gluon.nvidia.hopper")
    # Autograd imports this on the first backward pass that is given a gradient.
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    gc.freeze()
    return loaded


def serve(channel: socket.socket, suites: Suites) -> None:
    memory_limit.volunteer()
    setup = wire.receive(channel, messages.Setup)
    try:
        session, ready = start_session(setup, suites)
    except UsageError as error:
        wire.send(channel, messages.Mistake(str(error)))
        return
    except DeviceUnavailable as error:
        wire.send(channel, messages.Obstacle(str(error)))
        return
    except BaseException as error:
        wire.send(channel, messages.Failed(import_failure(error, Path(setup.root), setup.module)))
        return
    gc.freeze()  # Later collections need not walk the release's modules again.
    wire.send(channel, ready)
    server = _Server(session, channel)
    affinity = CpuAffinity(setup.options.core)
    while True:
        try:
            request = wire.receive(channel, messages.Request)
        except EOFError:
            return
        affinity.pin(isinstance(request, messages.TimeWall | messages.Tick))
        try:
            reply = server.answer(request)
        except UsageError as error:
            reply = messages.Mistake(str(error))
        except (Exception, SystemExit) as error:
            reply = messages.Failed(classify(error, session))
        wire.send(channel, reply)


@contextlib.contextmanager
def _processor_time_limit(seconds: float) -> Iterator[None]:
    """The signal is left to end the process, since no handler could interrupt torch or a compiler."""
    signal.setitimer(signal.ITIMER_PROF, seconds if math.isfinite(seconds) else 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class _Server:
    def __init__(self, session: Session, channel: socket.socket) -> None:
        self.session = session
        self.channel = channel
        self.form = contextlib.ExitStack()
        """Keeps the loaded workload's code path selected."""

    def answer(self, request: messages.Request) -> messages.Message:
        match request:
            case messages.RunRequest():
                with _processor_time_limit(request.most_seconds):
                    return self._run(request)
            case messages.Compile():
                from harness.worker.compiling import compile_case  # Late, as it brings Triton.

                return compile_case(self.session, request)
            case messages.RunTests():
                from harness.worker.programs.tests import run_tests  # Late, as it brings pytest.

                return run_tests(self.session, request, lambda event: wire.send(self.channel, event))
            case messages.RunScript():
                return run_script(self.session, request)
            case messages.CheckUses():
                return messages.UseProblems(
                    [sendable(problem_with(request.module, use)) for use in request.uses]
                )
            case messages.CheckAttributes():
                return messages.MissingAttributes(list(first_missing(request.module, request.uses)))
            case messages.DescribeModule():
                return describe_module(self.session, request)
            case messages.DescribeCall():
                return describe_call(self.session, request.case.case())
            case messages.RunReproducer():
                return run_reproducer(self.session, request.source)
            case messages.Load():
                self._unload()
                case = request.case.case()
                self.form.enter_context(self.session.form(case))
                self.workload = LoadedWorkload(self.session, case, request.aspect)
            case messages.Unload():
                self._unload()
            case messages.Count():
                return self.workload.profile()
            case messages.TimeWall():
                return messages.Seconds(self.workload.wall(request))
            case messages.StartCuda():
                gpu.evict_cache()
                if request.profiler:
                    gpu.DeviceClock().stop()
                gc.freeze()  # Later collections need not walk the release's modules again.
            case messages.StartClock():
                self.clock = gpu.DeviceClock()
            case messages.Tick():
                self.clock.run(self.workload.call)
            case messages.StopClock():
                return messages.DeviceTimes(self.clock.stop())
            case messages.DescribeLaunches():
                return messages.Launches(launches.digest(self.workload.call))
            case messages.MeasureCeilings():
                return messages.Ceilings(gpu.ceilings())
            case _:
                assert_never(request)
        return messages.Done()

    def _run(self, request: messages.RunRequest) -> messages.Ran:
        def forward_done(outcome: Outcome) -> None:
            wire.send(self.channel, messages.ForwardRan(outcome))

        case = request.case.case()
        if case.input_class.mode == modes.PRODUCTION:
            return messages.Ran(run_at_production_size(self.session, case), needs_restart=False)
        if case.input_class.mode == modes.STACKED:
            return messages.Ran(run_deep(self.session, request), self.session.needs_restart())
        if case.input_class.mode == modes.DEEP:
            outcome = run_deep(self.session, request)
            # If the release holds on to the GPU's memory, only the end of its process gives that back.
            return messages.Ran(outcome, self.session.needs_restart() or gpu.still_held())
        outcome = run_case(self.session, request, forward_done)
        return messages.Ran(outcome, self.session.needs_restart())

    def _unload(self) -> None:
        if not hasattr(self, "workload"):
            return
        del self.workload
        self.form.close()
        gc.collect()
        if self.session.device == "cuda":
            torch.cuda.empty_cache()
