"""`torch.cuda`, answering as one card. Work is done at once, so streams order nothing."""

import contextlib
import time
import uuid
from types import SimpleNamespace
from typing import Any

import torch

from harness.device.cards import Card
from harness.device.cuda import callbacks, tensors
from harness.device.cuda.tensors import CUDA, CudaTensors
from harness.device.faults import CannotExecute, Monitor

_NOTHING_TO_DO = (
    "init", "_lazy_init", "synchronize", "empty_cache", "reset_peak_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached", "reset_accumulated_memory_stats", "ipc_collect", "set_stream", "_sleep",
    "set_sync_debug_mode", "set_per_process_memory_fraction",
)  # fmt: skip
_ALWAYS_ZERO = (
    "current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
    "get_sync_debug_mode", "_exchange_device", "_maybe_exchange_device", "utilization",
)  # fmt: skip


def install(card: Card, monitor: Monitor, poisons: bool) -> CudaTensors:
    """Once in a process. Tensors only seem to be on the card inside the returned mode's `active()`.

    With `poisons`, `torch.empty` fills memory with a pattern that the device recognises.
    """
    mode = CudaTensors(poisons)
    callbacks.install(mode)
    # One function for each name, since Dynamo tells them apart by identity.
    answers: dict[str, Any] = {name: _constant(None) for name in _NOTHING_TO_DO}
    answers |= {name: _constant(0) for name in _ALWAYS_ZERO}
    answers |= _about_the_card(card) | _streams() | _generator()
    # A class, since libraries write `CUDAGraph | None` in annotations that are evaluated on import.
    answers["CUDAGraph"] = type(
        "CUDAGraph", (), {"__init__": lambda *_, **__: _refuse("a CUDA graph", monitor)}
    )
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _constant(0))
    _patch_torch()
    _patch_autocast()
    return mode


def _constant(value: Any) -> Any:
    return lambda *_, **__: value


def _refuse(what: str, monitor: Monitor) -> None:
    error = CannotExecute(f"the CPU device cannot execute {what}; run on a GPU")
    monitor.cannot_execute(error)
    raise error


def _about_the_card(card: Card) -> dict[str, Any]:
    major, minor = divmod(card.capability, 10)
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        total_memory=card.memory_gib * 2**30,
        L2_cache_size=card.l2_mib * 2**20,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=card.shared_memory,
        shared_memory_per_multiprocessor=card.shared_memory + (1024 if major >= 8 else 0),
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=card.name,
        uuid=uuid.UUID(int=0),
    )
    return {
        "is_available": _constant(True),
        "is_initialized": _constant(True),
        "device_count": _constant(1),
        "set_device": lambda device: tensors.parsed_device(device) and None,
        "get_device_name": _constant(card.name),
        "get_device_capability": _constant((major, minor)),
        "get_device_properties": _constant(properties),
        "get_arch_list": _constant([f"sm_{card.capability}"]),
        "is_bf16_supported": lambda including_emulation=True: major >= 8 or including_emulation,
        "is_tf32_supported": _constant(major >= 8),
        "mem_get_info": _constant((properties.total_memory, properties.total_memory)),
        "memory_stats": lambda *_: {},
        "is_current_stream_capturing": _constant(False),
    }


class Event:
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1e3 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(contextlib.nullcontext[None]):
    device = CUDA
    device_index = 0
    cuda_stream = 0

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        super().__init__()
        self.priority = priority

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass


class _DeviceContext(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.idx = 0


def _streams() -> dict[str, Any]:
    default = Stream()
    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": _constant(default),
        "default_stream": _constant(default),
        "stream": lambda stream: contextlib.nullcontext(),
        "device": _DeviceContext,
        "device_of": type("device_of", (_DeviceContext,), {}),
    }


def _generator() -> dict[str, Any]:
    """Device tensors draw from the CPU's generator, so their numbers are not the ones that a GPU draws."""
    generator = torch.default_generator
    return {
        "manual_seed": lambda seed: generator.manual_seed(int(seed)) and None,
        "manual_seed_all": lambda seed: generator.manual_seed(int(seed)) and None,
        "initial_seed": lambda: generator.initial_seed(),
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda state, *_, **__: generator.set_state(state) and None,
        "set_rng_state_all": lambda states: generator.set_state(states[0]) and None,
        "default_generators": (generator,),
    }


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator()


def _patch_torch() -> None:
    patches: list[tuple[Any, str, Any]] = [
        (torch, "Generator", _Generator),
        (torch, "set_default_device", tensors.set_default_device),
        (torch, "get_default_device", tensors.get_default_device),
        (torch.version, "cuda", torch.version.cuda or "12.8"),
        (torch.accelerator, "is_available", _constant(True)),
        (torch.accelerator, "device_count", _constant(1)),
        (torch.accelerator, "current_accelerator", _constant(torch.device("cuda"))),
        (torch.accelerator, "current_device_index", _constant(0)),
        (torch.accelerator, "synchronize", _constant(None)),
        (torch.accelerator, "current_stream", _constant(torch.cuda.current_stream())),
        (Stream, "is_capturing", _constant(False)),
    ]
    for owner, name, value in patches:
        setattr(owner, name, value)


def _patch_autocast() -> None:
    """CUDA's autocast also switches on the CPU's, which is the one that torch's operators obey here."""
    autocast: Any = torch.amp.autocast_mode.autocast
    stock_enter = autocast.__enter__
    stock_exit = autocast.__exit__

    def enter(self: Any) -> Any:
        if self.device == "cuda":
            self._on_cpu = (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))
            torch.set_autocast_enabled("cpu", self._enabled)
            torch.set_autocast_dtype("cpu", self.fast_dtype)
        return stock_enter(self)

    def leave(self: Any, *error: Any) -> Any:
        if self.device == "cuda":
            torch.set_autocast_enabled("cpu", self._on_cpu[0])
            torch.set_autocast_dtype("cpu", self._on_cpu[1])
        return stock_exit(self, *error)

    autocast.__enter__ = enter
    autocast.__exit__ = leave
