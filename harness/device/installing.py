"""Gives this process the emulated GPU."""

import warnings
from pathlib import Path

import torch

from harness.device.backend import build, identity, inductor, operators, runtime, streams
from harness.device.backend.library import DeviceLibrary, OperatorEvent, use
from harness.device.callers import callers
from harness.device.cards import Card
from harness.device.faults import CannotExecute, DeviceFault, FaultKind
from harness.device.ptx.cuda import calls
from harness.device.ptx.launch import CudaDevice, CudaMonitor


def install(card: Card, monitor: CudaMonitor, cache: Path) -> DeviceLibrary:
    """Once in a process, before it uses the card. The device is compiled in `cache` if need be."""

    def refuse(what: str) -> CannotExecute:
        error = CannotExecute(f"the CPU device cannot execute {what}; run on a GPU")
        monitor.cannot_execute(error)
        return error

    def on_event(event: OperatorEvent, text: str) -> None:
        if event is OperatorEvent.CANNOT_EXECUTE:
            refuse(text)
            return
        kind, what, detail = FaultKind.RACE, "between streams, on one tensor", text
        if event is OperatorEvent.READ_UNINITIALISED:
            kind, what = FaultKind.UNINITIALISED, f"in {text}"
            detail = "a value that nothing has written, as in `torch.empty`, reaches the host or a comparison"
        monitor.fault(DeviceFault(kind, "the program", what, detail, tuple(callers()[:1])))

    folder = build.built(cache)
    library = DeviceLibrary(folder / build.DEVICE, on_event)
    use(library)
    calls.connect(CudaDevice(card, monitor, library, cache))
    # Autograd's thread for the card could still be freeing tensors as Python exits, which aborts the process.
    torch.autograd.set_multithreading_enabled(False)
    identity.publish(card, library, folder)
    runtime.install(card, library)
    streams.Event.on_timing = monitor.timed
    inductor.install()
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        operators.install()
    if torch.distributed.is_available():
        from harness.device.backend import distributed

        distributed.install(refuse)
    return library
