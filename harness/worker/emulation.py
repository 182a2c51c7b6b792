"""Without a GPU: puts the CPU device under the release, and notes what it reports in the call's trace."""

import os
from collections.abc import Iterable

from harness.device import children, installing
from harness.device.backend.library import DeviceLibrary
from harness.device.cards import CARDS
from harness.device.faults import DeviceFault, FaultKind
from harness.device.ptx.kernel import CudaKernel
from harness.device.ptx.launch import CudaLaunch, CudaMonitor
from harness.device.triton import driver
from harness.device.triton.execution import Traffic
from harness.device.triton.inspection import rounds_to
from harness.device.triton.kernel import Kernel, TritonMonitor
from harness.model.states import Fault
from harness.targets import cache
from harness.worker.call_trace import TRACE
from harness.worker.extensions.activity import ACTIVITY
from harness.worker.line_coverage import COVERAGE
from harness.worker.messages import KernelBuild

_FAULTS = {
    FaultKind.STRAY_READ: Fault.READS_OUTSIDE,
    FaultKind.STRAY_WRITE: Fault.WRITES_OUTSIDE,
    FaultKind.UNINITIALISED: Fault.READS_UNINITIALISED,
    FaultKind.FALSE_HINT: Fault.FALSE_HINT,
    FaultKind.RACE: Fault.RACE,
    FaultKind.DIVERGENT_BARRIER: Fault.DIVERGENT_BARRIER,
}


class _Tracer(TritonMonitor, CudaMonitor):
    def __init__(self, takes_host_tensors: bool) -> None:
        self.takes_host_tensors = takes_host_tensors

    @property
    def runs_corners_only(self) -> bool:
        return TRACE.runs_corners_only

    @property
    def undefined_lanes(self) -> float | None:
        return TRACE.undefined_lanes

    @property
    def counts_bytes(self) -> bool:
        return TRACE.work is not None

    @property
    def work_left(self) -> float:
        return TRACE.work_left

    @work_left.setter
    def work_left(self, work: float) -> None:
        TRACE.work_left = work

    def launched(self, kernel: Kernel, traffic: Traffic | None) -> None:
        TRACE.emulated = True
        TRACE.used_tf32 |= kernel.uses_tf32
        TRACE.rounds_to |= rounds_to(kernel)
        TRACE.ran.update(
            (function.__code__.co_filename, function.__qualname__) for function in kernel.python_functions
        )
        if traffic:
            if kernel not in TRACE.kernels:
                TRACE.tiles.update(
                    each for each in kernel.src.constants.values() if type(each) is int and each >= 64
                )
            if COVERAGE.is_on:
                COVERAGE.note_kernel(kernel, kernel.lines_of(traffic.sites), kernel.sources.functions)
            TRACE.kernels[kernel] = 0
            if TRACE.work:
                TRACE.work.launched(traffic.moved, is_kernel=True)

    def launched_cuda(self, launch: CudaLaunch) -> None:
        TRACE.emulated = True
        ACTIVITY.launched(launch)
        if launch.first_runs is not None:
            TRACE.kernels[launch.kernel] = max(launch.shared_bytes, TRACE.kernels.get(launch.kernel, 0))
            if TRACE.work:
                TRACE.work.launched(launch.moved, is_kernel=True)

    def fault(self, fault: DeviceFault) -> None:
        # A Triton kernel's name leads to its few lines. One of C++ may be spread over many files.
        native = [each for each in fault.lines if not each.file.endswith(".py")]
        places = dict.fromkeys(f"{os.path.basename(file)}:{number}" for file, number in native)
        where = f" ({' and '.join(places)})" if places else ""
        TRACE.faults.setdefault(_FAULTS[fault.kind], f"{fault.what} in {fault.kernel}{where}")


def install(architecture: str, has_card: bool, takes_host_tensors: bool = False) -> DeviceLibrary | None:
    """Without `has_card`, torch knows no GPU, and kernels take the host's tensors."""
    card = CARDS[architecture]
    tracer = _Tracer(takes_host_tensors)
    library = installing.install(card, tracer, cache.devices()) if has_card else None
    driver.install(card, tracer)
    return library


def install_in_children(architecture: str) -> None:
    children.call_with_torch(f"{__name__}:install", architecture, True, True)


def build(kernels: Iterable[Kernel | CudaKernel]) -> dict[str, KernelBuild]:
    """Compiles each to machine code. A kernel gets the most that any specialisation of it uses."""
    builds: dict[str, KernelBuild] = {}
    for kernel in kernels:
        found = builds.setdefault(kernel.name, KernelBuild())
        try:
            resources = dict(kernel.resources)
        except Exception as error:
            found.problem = f"does not compile: {_reason(error)[:200]}"
            continue
        resources["shared_memory"] += TRACE.kernels.get(kernel, 0)
        if isinstance(kernel, Kernel) and resources["shared_memory"] > kernel.device.card.shared_memory:
            found.problem = f"does not fit: it needs {resources['shared_memory']} bytes of shared memory"
        for name, used in resources.items():
            found.resources[name] = max(used, found.resources.get(name, 0))
    return builds


def _reason(error: BaseException) -> str:
    """The compiler wraps it in a listing for each function on the way, and ends some of these on a caret."""
    while error.__cause__:
        error = error.__cause__
    said = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return said[-1] if said else repr(error)
