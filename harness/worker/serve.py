"""A worker's life: import the release, then answer requests until the main process hangs up."""

import contextlib
import functools
import gc
import os
import random
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from harness.cases import modes
from harness.cases.case import Case
from harness.cases.tensors import input_values
from harness.errors import UsageError
from harness.suite.binding import Shim, Unsupported
from harness.suite.loading import Suites, load_suites, suite_mistake
from harness.worker import appetite, device, importing, settings, wire
from harness.worker.calls import run_case
from harness.worker.deep import run_deep
from harness.worker.seat import Seat
from harness.worker.session import HAS_TRITON, NO_TRITON, Session, lacks_triton
from harness.worker.timing import Bench

_SLOW_IMPORTS = ("torch._dynamo",)
_MEASURED = ("wall", "tick")
_suites: list[Suites] = []


def preload(suites: Sequence[Path], device: str) -> None:
    """Runs once, in the launcher."""
    _suites.append(load_suites(suites))
    if HAS_TRITON:
        import triton.runtime.interpreter

        if device == "cuda":  # A hash of Triton's whole library, which each worker's first launch would take.
            getattr(triton.runtime.cache, "triton_key", str)()
    # Autograd imports this on the first backward pass that is given a gradient.
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    gc.freeze()


def serve(channel: socket.socket) -> None:
    appetite.volunteer()
    order = wire.receive(channel)
    try:
        session, facts = _import_release(order)
    except UsageError as error:
        wire.send(channel, {"mistake": str(error)})
        return
    except BaseException as error:
        wire.send(channel, {"broken": f"{type(error).__name__}: {error}"[:500]})
        return
    wire.send(channel, facts)
    requests, seat = _Requests(session, channel), Seat(order.get("core"))
    while True:
        try:
            request, arguments = wire.receive(channel)
        except EOFError:
            return
        seat.take(pinned=request in _MEASURED)
        try:
            reply = getattr(requests, request)(**arguments)
        except UsageError as error:
            reply = {"mistake": str(error)}
        except (Exception, SystemExit) as error:
            reply = {"failed": session.classify(error), "spoilt": True}
        wire.send(channel, reply)


def _import_release(order: dict[str, Any]) -> tuple[Session, dict[str, Any]]:
    root, module, on_cpu = Path(order["root"]), order["module"], order["device"] == "cpu"
    if card := order.get("card"):
        os.environ["CUDA_VISIBLE_DEVICES"] = card
    if seed := order.get("scatter"):
        _scatter_heap(seed)
    if cache := order.get("compile_cache"):
        os.environ["TRITON_CACHE_DIR"] = cache
    if HAS_TRITON:
        from harness.worker import autotuning, compiling
        from harness.worker.interpreter import launch

        architecture = order.get("compile_for")
        autotuning.install(interpreted=on_cpu)
        if architecture:
            compiling.install(architecture)
        elif on_cpu:
            launch.install()
    package = _suites[0].package(order["package"])
    shims = [shim for shim in package.shims if on_cpu or not shim.cpu_only]
    slow = [name for name in _SLOW_IMPORTS if name not in sys.modules]
    importing.prefer(root, module, order["on_path"])
    gap, usual = "", settings.snapshot()
    try:
        _apply([shim for shim in shims if shim.before_import])
        importing.import_proven(root, module, order["focus"])
        _apply([shim for shim in shims if not shim.before_import])
    except ModuleNotFoundError as error:
        if not lacks_triton(error):
            raise
        gap = NO_TRITON
    libraries = {"torch": str(torch.__version__), "numpy": numpy.__version__}
    if HAS_TRITON:
        libraries["triton"] = sys.modules["triton"].__version__
    return Session(_suites[0], package, root, module, order["device"], gap), {
        "libraries": libraries,
        "shims": [shim.reason for shim in shims],
        "settings": settings.changes(usual),
        "slow_imports": [name for name in slow if name in sys.modules],
    }


def _apply(shims: list[Shim]) -> None:
    for shim in shims:
        try:
            shim.apply()
        except Unsupported:
            continue  # This release has nothing for the shim to change.
        except ImportError:
            raise
        except Exception as error:
            raise suite_mistake(error, _suites[0].paths) from error


@functools.cache  # Keeps the blocks alive.
def _scatter_heap(seed: int) -> list[bytes]:
    """Forked workers would lay out their objects alike, and repeat the same luck in every round."""
    chance = random.Random(seed)
    blocks = [
        bytes(chance.randrange(2 ** chance.randrange(4, 16))) for _ in range(chance.randrange(200, 600))
    ]
    return chance.sample(blocks, len(blocks) // 2)


class _Requests:
    """One method for each thing that the main process can ask."""

    def __init__(self, session: Session, channel: socket.socket) -> None:
        self.session, self.channel = session, channel

    def run(self, case: Any, inputs: Any, upstream: Any, poison: Any) -> dict[str, Any]:
        def forward_done(outcome: Any) -> None:  # So that a crash in backward does not take it along.
            wire.send(self.channel, {"partial": outcome.to_message()})

        torch.manual_seed(case["seed"])
        if (parsed := Case.from_json(case)).input_class.mode == modes.DEEP:
            outcome = run_deep(self.session, parsed, inputs, upstream)
            # If the release holds on to the card's memory, only the end of its process gives that back.
            return {"outcome": outcome.to_message(), "spoilt": self.session.spoilt() or device.still_held()}
        outcome = run_case(self.session, parsed, inputs, upstream, poison, forward_done)
        return {"outcome": outcome.to_message(), "spoilt": self.session.spoilt()}

    def compile(self, case: Any) -> dict[str, Any]:
        from harness.worker.compiling import KERNELS

        KERNELS.clear()
        loaded = Case.from_json(case)
        outcome = run_case(self.session, loaded, input_values(loaded), None, (0, 0), lambda _: None)
        halves = (outcome.forward, outcome.backward)
        stopped = [half.message for half in halves if half.state == "gap" or not KERNELS]
        return {"kernels": KERNELS, "stopped": stopped[0] or "it launched none" if stopped else ""}

    def tests(self, path: str, done: list[str]) -> dict[str, Any]:
        from harness.worker.own_tests import run_tests

        run_tests(path, done, lambda *said: wire.send(self.channel, {"partial": said}))
        return {"spoilt": True}

    def load(self, case: Any, aspect: str) -> dict[str, Any]:
        self.unload()
        loaded = Case.from_json(case)
        self.form = contextlib.ExitStack()
        self.form.enter_context(self.session.form(loaded))
        self.bench = Bench(self.session, loaded, aspect)
        return {}

    def unload(self) -> dict[str, Any]:
        if hasattr(self, "bench"):
            del self.bench
            self.form.close()
            gc.collect()
            if self.session.device == "cuda":
                torch.cuda.empty_cache()
        return {}

    def profile(self) -> dict[str, Any]:
        return self.bench.profile()

    def wall(self, loops: int, on_device: bool, rehearse: bool = False) -> dict[str, Any]:
        return {"seconds": self.bench.wall(loops, on_device, rehearse)}

    def warm(self, clock: bool) -> dict[str, Any]:
        """Start CUDA, or its profiler. Each takes a second or more, which workers can spend at once."""
        device.evict_cache()
        if clock:
            device.DeviceClock().stop()
        gc.freeze()  # Later collections need not walk the release's modules again.
        return {}

    def start_clock(self) -> dict[str, Any]:
        self.clock = device.DeviceClock()
        return {}

    def tick(self) -> dict[str, Any]:
        self.clock.run(self.bench.call)
        return {}

    def stop_clock(self) -> dict[str, Any]:
        return {"calls": self.clock.stop()}

    def ceilings(self) -> dict[str, Any]:
        return device.ceilings()
