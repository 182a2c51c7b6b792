"""Holds one workload ready, and measures it on request."""

import contextlib
import functools
import gc
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, input_values, named_outputs
from harness.recording.ops import op_of
from harness.suite.binding import Unsupported
from harness.worker import best_config, gpu
from harness.worker.call_trace import TRACE
from harness.worker.calls import input_gradients, with_autograd
from harness.worker.counters import OperatorCounter
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import TimeWall, WorkloadFacts
from harness.worker.session import Session
from harness.worker.work import Work, WorkLog

_CHANCE = random.SystemRandom()  # A seeded one would be alike in all forked workers.


class LoadedWorkload:
    def __init__(self, session: Session, case: Case, aspect: str) -> None:
        self.session = session
        TRACE.reset()
        inputs = input_values(case, session.device)
        build = functools.partial(_forward if aspect == "forward" else _backward, session, case)
        placed = {path: each.to(session.tensor_device) for path, each in inputs.items()}
        session.synchronise()
        started = time.perf_counter()
        # Kernels on the CPU device are only counted, and torch.compile cannot trace them.
        with session.tracing() if session.device == "cpu" else contextlib.nullcontext():
            self.call, moved = build(placed)
        if TRACE.kept_eager and not TRACE.emulated:  # To be timed as compiled, it needs the host's tensors.
            self.call, moved = build(inputs)
        session.synchronise()
        self.first_call = time.perf_counter() - started
        self.returns_tensors = sum(tensor.is_cuda for tensor in moved) > len(inputs) or aspect == "backward"
        self.in_place = bool(op_of(session.suites, case).overwrites)
        self.least_work = (sum(tensor.nbytes for tensor in moved), 0)
        declared = session.suites.ops[case.op].least_work
        if declared:
            self.least_work = declared(aspect, **substitute(case.args, lambda path, _: inputs[path]))

    def profile(self) -> WorkloadFacts:
        on_cuda = self.session.device == "cuda"
        TRACE.reset()
        COVERAGE.take()
        work = self._count() if on_cuda else best_config.least_work(self._count)
        # Host code is what returns no tensor, changes none, and so can have no reason to launch anything.
        host_only = not self.returns_tensors and not work.counts["launches"] and not self.in_place
        if on_cuda:
            counts: dict[str, float] = {
                "host_syncs": gpu.host_synchronisations(self.call),
                "peak_memory": gpu.peak_memory(self.call),
            }
            work = Work(counts, split_costs={})
        return WorkloadFacts(
            work.counts,
            emulated=TRACE.emulated,
            tunes=TRACE.configs > 1,
            uses_device=on_cuda and not host_only,
            ran=self.session.ran(),
            first_call=self.first_call,
            least_work=(float(self.least_work[0]), float(self.least_work[1])),
            split_costs=work.split_costs,
            marks=COVERAGE.take(),
        )

    def _count(self) -> Work:
        log = TRACE.work = WorkLog()
        try:
            with (
                OperatorCounter(self.session.tensor_device, log).watching(),
                self.session.tracing(),
            ):
                _held = self.call()  # So that the log does not take the results for temporaries.
            return log.total()
        finally:
            TRACE.work = None

    def wall(self, request: TimeWall) -> float:
        """Seconds for one call, from the host's first step to the device's last."""
        call = self.call
        loops = request.loops
        on_device = request.on_device
        _held = [] if on_device else _fill_the_allocators_gaps()
        if request.warm_up:
            call()
        if on_device:
            gpu.evict_cache()
            torch.cuda.synchronize()
        gc.disable()  # A collection would land on whichever sample happened to cross a threshold.
        try:
            started = time.perf_counter()
            for _ in range(loops):
                call()
            if on_device:
                torch.cuda.synchronize()
            return (time.perf_counter() - started) / loops
        finally:
            gc.enable()


def _fill_the_allocators_gaps() -> list[float]:
    """Numbers to hold during a sample, so that those which the call makes come from a pool with room.

    Python takes them from the pool that last had one freed. Where that pool is nearly full, a loop of
    arithmetic is some 4% slower, and a process would have the same luck in every sample.
    """
    return [float(number) for number in range(_CHANCE.randrange(2048, 4096))]


def _forward(session: Session, case: Case, inputs: Tensors) -> tuple[Callable[[], Any], list[torch.Tensor]]:
    call = session.prepare(case, inputs)
    return call, [*inputs.values(), *named_outputs(call()).values()]


def _backward(session: Session, case: Case, inputs: Tensors) -> tuple[Callable[[], Any], list[torch.Tensor]]:
    passed, leaves = with_autograd(session, case, inputs)
    if not leaves:
        raise Unsupported("it has no gradient")
    outputs = named_outputs(session.prepare(case, passed)())
    upstream = {
        name: torch.randn(output.shape, dtype=output.dtype, device=output.device)
        for name, output in outputs.items()
        if output.requires_grad
    }
    call = functools.partial(input_gradients, outputs, upstream, leaves, keep=True)
    return call, [*upstream.values(), *call().values()]
