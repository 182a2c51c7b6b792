"""Gives this process the emulated GPU."""

import sys
import traceback
import warnings
from pathlib import Path

import torch

from harness.device import allocations
from harness.device.backend import build, identity, operators, runtime
from harness.device.backend.library import Event, Library
from harness.device.cards import Card
from harness.device.faults import CannotExecute, DeviceFault, FaultKind, Line, Monitor
from harness.device.ptx.cuda import calls
from harness.device.ptx.launch import Device

_NOT_THE_PROGRAM_S = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<frozen")


def install(card: Card, monitor: Monitor, cache: Path) -> Library:
    """Once in a process, before it uses the card. The device is compiled in `cache` if need be."""

    def refuse(what: str) -> CannotExecute:
        error = CannotExecute(f"the CPU device cannot execute {what}; run on a GPU")
        monitor.cannot_execute(error)
        return error

    def on_event(event: Event, operator: str) -> None:
        if event is Event.CANNOT_EXECUTE:
            refuse(operator)
            return
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        lines = [Line(*each) for each in stack if not each[0].startswith(_NOT_THE_PROGRAM_S)]
        detail = "a value that nothing has written, as in `torch.empty`, reaches the host or a comparison"
        monitor.fault(
            DeviceFault(FaultKind.UNINITIALISED, "the program", f"in {operator}", detail, tuple(lines[:1]))
        )

    folder = build.built(cache)
    library = Library(folder / build.DEVICE, on_event)
    allocations.use(library)
    calls.connect(Device(card, monitor, library, cache))
    # Autograd's thread for the card could still be freeing tensors as Python exits, which aborts the process.
    torch.autograd.set_multithreading_enabled(False)
    identity.publish(card, library, folder)
    runtime.install(card, library, refuse)
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        operators.install()
    if torch.distributed.is_available():
        from harness.device.backend import distributed

        distributed.install(refuse)
    return library
