"""Puts the device in the place of Triton's driver. Launching, binding and specialising stay Triton's own."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import triton
import triton.compiler
from triton._C import libtriton
from triton.runtime.autotuner import Autotuner

from harness.device.backend import graphs
from harness.device.backend.library import has_card
from harness.device.cards import REGISTERS, Card
from harness.device.faults import CannotExecute
from harness.device.memory import allocations
from harness.device.triton.kernel import TritonDevice, TritonMonitor


def install(card: Card, monitor: TritonMonitor) -> None:
    """Once in a process, before any kernel is launched."""
    device = TritonDevice(card, monitor)
    triton.runtime.driver.set_active(_Driver(device))
    triton.compile = triton.compiler.compile = triton.compiler.compiler.compile = device.compile
    allocations.watch_host_addresses()
    _refuse_cublas(device)
    _ignore_requests_to_interpret()
    _tune_without_timing()


class _Driver:
    def __init__(self, device: TritonDevice) -> None:
        self._device = device
        self.card = device.card
        self.utils = self

    def launcher_cls(self, source: Any, metadata: Any) -> NoReturn:
        """Only a kernel that `TritonDevice.compile` left to Triton's own compiler asks for a launcher."""
        error = CannotExecute("a kernel that was compiled from a file of IR or for another card")
        raise self._device.refusal(metadata.name, error)

    def is_active(self) -> bool:
        return True

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        pass

    def get_current_stream(self, device: int | None = None) -> int:
        return graphs.current_stream()

    def get_current_target(self) -> Any:
        return self._device.target

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return divmod(self.card.capability, 10)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": self.card.shared_memory,
            "max_num_regs": REGISTERS,
            "multiprocessor_count": self.card.multiprocessors,
            "warpSize": 32,
            # Nominal: nothing that is timed here says anything about a GPU.
            "sm_clock_rate": 1_500_000,
            "mem_clock_rate": 1_500_000,
            "mem_bus_width": 4096,
        }

    def get_benchmarker(self) -> Callable[..., Any]:
        return _call_once

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        pass


def _refuse_cublas(device: TritonDevice) -> None:
    """Triton's own binding of cuBLASLt would look for the real library."""

    def refuse(*_: Any) -> NoReturn:
        raise device.refusal("triton's `nvidia.cublas`", CannotExecute("cuBLASLt"))

    libtriton.nvidia.cublas.CublasLt = refuse


def _ignore_requests_to_interpret() -> None:
    """A program may set TRITON_INTERPRET itself. Its kernels would then bypass the device and its checks."""
    propagates = triton.knobs.propagate_env
    triton.knobs.propagate_env = False  # Some packages only look whether the variable exists.
    triton.knobs.runtime.interpret = False
    triton.knobs.propagate_env = propagates


def _call_once(call: Callable[[], Any], quantiles: Any = None, **_: Any) -> list[float]:
    call()
    if has_card():
        torch.cuda.synchronize()  # As timing does, which is why tuning cannot be captured.
    return [1.0, 1.0, 1.0]


def _tune_without_timing() -> None:
    """The autotuner prunes, tries each configuration with its hooks, and drops those that do not compile,
    as on a GPU. All then take the same time, so the first that works is chosen."""
    stock_bench = Autotuner._bench

    def bench(tuner: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
        # Warps and stages do not change a result, so one of each such set is enough.
        tried = vars(tuner).setdefault("_tried", (None, []))
        if tried[0] is not tuner.nargs:  # A new call.
            tried = tuner._tried = (tuner.nargs, [])
        if config.kwargs in tried[1]:
            return [2.0, 2.0, 2.0]
        times = stock_bench(tuner, *args, config=config, **meta)
        if math.isfinite(times[0]):
            tried[1].append(config.kwargs)
        return times

    def without_disk_cache(tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
        benchmark()  # A real GPU must never read these times.
        return False

    Autotuner._bench = bench
    Autotuner.do_bench = staticmethod(_call_once)
    Autotuner.check_disk_cache = without_disk_cache
