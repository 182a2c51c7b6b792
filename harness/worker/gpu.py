"""Measurements that only a GPU has."""

import contextlib
import functools
import gc
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.profiler import profile

_MARKER = "spin_kernel"  # What `torch.cuda._sleep` launches.


@functools.cache
def _scratch() -> torch.Tensor:
    return torch.empty(2 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")


def evict_cache() -> None:
    _scratch().zero_()


def still_held() -> bool:
    """Frees what it can, and says whether much memory is in use even so."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() > 1 << 30


@contextlib.contextmanager
def marked() -> Iterator[None]:
    """Launch a marker kernel before and after the body, for a `DeviceClock` to find."""
    torch.cuda._sleep(1)
    try:
        yield
    finally:
        torch.cuda._sleep(1)


class DeviceClock:
    """Adds up the time that each call's kernels and copies spend on the device, from a cold L2.

    Events around a call would also count the gaps in which the host was busy or waiting, so this reads
    the profiler's record of each kernel. A marker kernel on either side tells one call from the next.
    """

    def __init__(self) -> None:
        evict_cache()
        torch.cuda.synchronize()
        # What torch.profiler wraps. That imports Inductor, which takes seconds in each process.
        self._profile = profile(use_device="cuda", use_cpu=False, use_kineto=True)
        self._profile.__enter__()

    def run(self, call: Callable[[], Any]) -> None:
        evict_cache()
        with marked():
            call()
            torch.cuda.synchronize()  # The call may have used other streams.
        torch.cuda.synchronize()

    def stop(self) -> list[list[float]]:
        """For each call, the seconds of each thing that it launched."""
        calls, _ = self._events()
        return [[event.duration_ns() / 1e9 for event in call] for call in calls]

    def kernel_names(self) -> tuple[list[list[str]], list[str]]:
        """Stop, and name what ran between each pair of markers, and what ran outside them."""
        calls, others = self._events()
        return [[event.name() for event in call] for call in calls], [event.name() for event in others]

    def _events(self) -> tuple[list[list[Any]], list[Any]]:
        self._profile.__exit__(None, None, None)
        assert self._profile.kineto_results
        events = [e for e in self._profile.kineto_results.events() if e.device_type().name == "CUDA"]
        calls: list[list[Any]] = []
        others = []
        inside = False
        for event in sorted(events, key=lambda event: event.start_ns()):
            if _MARKER in event.name():
                inside = not inside
                if inside:
                    calls.append([])
            elif inside:
                calls[-1].append(event)
            else:
                others.append(event)
        return calls, others


def peak_memory(call: Callable[[], Any]) -> int:
    # Anything freed during the call would hide its peak: garbage, or what autograd's own thread still holds.
    with torch.autograd.set_multithreading_enabled(False):
        call()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
    # Requested bytes, since the allocator's rounding depends on what it happens to have cached.
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def host_synchronisations(call: Callable[[], Any]) -> int:
    # On this thread, since warnings from autograd's own thread go to stderr instead.
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_multithreading_enabled(False):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _seconds(call: Callable[[], Any]) -> float:
    def once() -> float:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        call()  # Keeps the device busy while the next launch is prepared.
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return statistics.median(once() for _ in range(7))


def ceilings() -> dict[str, float]:
    """What this card does now: bytes a second in a copy, and operations a second in a matrix product."""
    size = min(1 << 30, torch.cuda.mem_get_info()[0] // 4)
    source = torch.randint(255, (size,), dtype=torch.uint8, device="cuda")
    rates = {"bytes": 2 * size / _seconds(functools.partial(torch.empty_like(source).copy_, source))}
    for name in ("float32", "tf32", "float16", "bfloat16"):
        torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
        square = torch.randn(4096, 4096, device="cuda", dtype=getattr(torch, name, torch.float32))
        with contextlib.suppress(RuntimeError):  # Older cards have no bfloat16.
            rates[name] = 2 * 4096**3 / _seconds(functools.partial(torch.mm, square, square))
    return rates
