"""Runs a reproducer as its user would, without the cost of a new Python process.

Without a GPU each script gets a fork of this worker, which has imported the release and called nothing, so
no script sees what another left behind. CUDA does not survive a fork and takes a second to start, so on a GPU
the scripts share the worker.
"""

import contextlib
import importlib
import os
import socket
import sys
from typing import Any

import torch

from harness.device.backend.library import FreshMemory
from harness.model.states import State
from harness.worker import settings, wire
from harness.worker.call_trace import TRACE
from harness.worker.messages import Ran
from harness.worker.outcome import Failure, Outcome, PassResult
from harness.worker.session import Session

_SLOW_IMPORTS = {
    "assert_close": "torch.distributed.tensor",
    "use_deterministic_algorithms": "torch._inductor.config",
}
"""What torch imports on the first call of these functions. It takes many times as long as a script does."""


def run_reproducer(session: Session, source: str) -> Ran:
    if session.device == "cuda":
        return _run_here(session, source)
    for function, module in _SLOW_IMPORTS.items():
        if function in source:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    ours, theirs = socket.socketpair()
    child = os.fork()
    if child == 0:
        try:
            wire.send(theirs, _run_here(session, source))
        finally:
            os._exit(0)
    theirs.close()
    try:
        return wire.receive(ours, Ran)
    except EOFError:
        crashed = PassResult.failed(Failure(State.CRASHED, "the script's process ended"))
        return Ran(Outcome(forward=crashed), needs_restart=False)
    finally:
        ours.close()
        os.waitpid(child, 0)


def _run_here(session: Session, source: str) -> Ran:
    TRACE.reset(config=0)
    names: dict[str, Any] = {"__name__": "__main__"}
    result = PassResult(State.RETURNED)
    with contextlib.ExitStack() as stack:
        stack.callback(settings.restore, settings.snapshot())
        if session.emulator:  # As under `harness run`.
            stack.enter_context(session.emulator.filling(FreshMemory.TRACEABLE_NANS))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            exec(compile(source, "<reproducer>", "exec", dont_inherit=True), names)
            session.synchronise()
        except (Exception, SystemExit) as error:
            result = PassResult.failed(Failure(State.RAISED, "", type(error).__name__))
        if "form" in names:  # A script selects its code path for good. See `shim_lines`.
            stack.push(names["form"])
    needs_restart = session.needs_restart()
    if needs_restart:
        result = PassResult.failed(Failure(State.CRASHED, "the CUDA context ended"))
    result.faults = TRACE.faults
    return Ran(Outcome(forward=result), needs_restart)
