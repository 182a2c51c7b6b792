"""Holds one workload ready, and measures it on request."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch

from harness.cases.case import Case, substitute
from harness.cases.tensors import Tensors, input_values, named_outputs
from harness.suite.binding import Unsupported
from harness.worker import device
from harness.worker.calls import input_gradients, with_autograd
from harness.worker.counters import Counter
from harness.worker.session import Session
from harness.worker.watch import WATCH


class Bench:
    def __init__(self, session: Session, case: Case, aspect: str) -> None:
        self.session = session
        WATCH.reset()
        inputs = input_values(case, session.device)
        build = functools.partial(_forward if aspect == "forward" else _backward, session, case, inputs)
        session.synchronise()
        started = time.perf_counter()
        # Interpreted kernels are only counted, and torch.compile cannot trace them.
        with session.tracing() if session.device == "cpu" else contextlib.nullcontext():
            self.call, moved = build()
        if WATCH.kept_eager and not WATCH.interpreted:
            self.call, moved = build()
        session.synchronise()
        self.first_call = time.perf_counter() - started
        self.returns_tensors = sum(tensor.is_cuda for tensor in moved) > len(inputs) or aspect == "backward"
        self.in_place = bool(session.suites.ops[case.op].overwrites)
        self.least_work = (sum(tensor.nbytes for tensor in moved), 0)
        if declared := session.suites.ops[case.op].least_work:
            self.least_work = declared(aspect, **substitute(case.args, lambda path, _: inputs[path]))

    def profile(self) -> dict[str, Any]:
        """Everything about the call that is a count rather than a time."""
        on_cuda = self.session.device == "cuda"
        WATCH.reset()
        with Counter(self.session.device).watching(), self.session.tracing():
            self.call()
        counts = {"launches": WATCH.launches, "allocations": WATCH.allocations}
        counts |= {"bytes_loaded": WATCH.loaded, "bytes_stored": WATCH.stored}
        if on_cuda:
            counts = {"host_syncs": device.host_synchronisations(self.call)}
            counts["peak_memory"] = device.peak_memory(self.call)
        # Host code is what returns no tensor, changes none, and so can have no reason to launch anything.
        host_only = not self.returns_tensors and not WATCH.launches and not self.in_place
        facts = {
            "first_call": self.first_call,
            "least_work": self.least_work,
            "uses_device": on_cuda and not host_only,
        }
        return {
            "counts": counts,
            "interpreted": WATCH.interpreted,
            "tunes": WATCH.configs > 1,
            "ran": self.session.ran(),
            **facts,
        }

    def wall(self, loops: int, on_device: bool, rehearse: bool) -> float:
        """Seconds for one call, from the host's first step to the device's last."""
        call = self.call
        if rehearse:
            call()
        if on_device:
            device.evict_cache()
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
