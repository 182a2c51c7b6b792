"""Poisoned allocations and guard bands, which make a stray access show in the result."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.device.backend.library import DeviceLibrary
from harness.worker.call_trace import TRACE
from harness.worker.dispatch import UNINITIALISED, OperatorHook
from harness.worker.messages import Poison

_FILLED = {"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "ones", "ones_like"}
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 512  # torch's CUDA allocator gives this much, and Triton specialises on alignment.
_WIDEST_BAND = 1 << 22
_BANDS_AT_ONCE = 32
# As a float of any width, 0xFF bytes are a NaN and 0x7B bytes are huge. One of the two gets through
# anything that swallows the other: a NaN-skipping maximum, or a product with zero.
POISONS = (0xFF, 0x7B)


@dataclass(frozen=True)
class _Banded:
    name: str
    before: torch.Tensor
    after: torch.Tensor


class Guards(ABC):
    """While they watch, every tensor that the release allocates is poisoned and has a band on each side."""

    def __init__(self, poison: Poison) -> None:
        self._fresh = POISONS[poison.fresh]
        self._outside = POISONS[poison.outside]

    @property
    def gap_value(self) -> float:
        """What the gaps of a strided float tensor hold: large enough to win a maximum, and not so large
        that a small update rounds away."""
        return float("nan") if self._outside == POISONS[0] else 1000.0

    @abstractmethod
    def watching(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def protect(self, name: str, tensor: torch.Tensor, device: str) -> torch.Tensor:
        """A copy on that device with the same strides, whose storage is exactly as large and has bands."""

    @abstractmethod
    def breached(self) -> str | None:
        """The first tensor whose bands were written to since the last time that this was asked."""


class AllocatorGuards(Guards):
    """On the emulated GPU, whose allocator does the work."""

    def __init__(self, emulator: DeviceLibrary, poison: Poison, watches_host: bool) -> None:
        super().__init__(poison)
        self._emulator = emulator
        self._on_host = HookGuards("cpu", poison, watches_host)
        self._watches_host = watches_host

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._emulator.take_roundings()
        on_host = self._on_host.watching() if self._watches_host else contextlib.nullcontext()
        try:
            with self._emulator.filling(self._fresh), on_host:
                yield
        finally:
            TRACE.rounds_to |= self._emulator.take_roundings()

    def protect(self, name: str, tensor: torch.Tensor, device: str) -> torch.Tensor:
        if device == "cpu":
            return self._on_host.protect(name, tensor, device)
        storage = storage_bytes(tensor).to("cuda").untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype, device="cuda")
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def breached(self) -> str | None:
        size = self._emulator.take_breach()
        if size:
            return f"a tensor of {size} bytes"
        return self._on_host.breached()


class HookGuards(OperatorHook, Guards):
    """On a real GPU and on the CPU, where a hook must replace what torch's operators allocate."""

    def __init__(self, device: str, poison: Poison, watches_host: bool) -> None:
        OperatorHook.__init__(self, device)
        Guards.__init__(self, poison)
        self._watched = {device, "cpu"} if watches_host else {device}
        self._banded: dict[str, list[_Banded]] = defaultdict(list)
        """By device."""

    def protect(self, name: str, tensor: torch.Tensor, device: str) -> torch.Tensor:
        """The copy is queued on the current stream, and not waited for."""
        size = tensor.untyped_storage().nbytes()
        if not size:
            return tensor.to(device)
        # As wide as the tensor would be if it were dense: a wrong stride reaches about that far.
        wanted = min(max(size, tensor.nbytes, 4096), _WIDEST_BAND)
        band = math.ceil(wanted / _ALIGNMENT) * _ALIGNMENT
        whole = torch.full((size + 2 * band,), self._outside, dtype=torch.uint8, device=device)
        whole[band:-band].copy_(storage_bytes(tensor), non_blocking=True)
        self._banded[device].append(_Banded(name, whole[:band], whole[-band:]))
        storage = whole.untyped_storage()[band : band + size]
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def before(self, operator: Any, args: Any) -> None:
        """A storage between bands cannot grow, so a tensor that is about to gives them up."""
        if operator is torch.ops.aten.resize_.default and math.prod(args[1]) > args[0].numel():
            tensor = args[0]
            tensor.set_(
                tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        name = operator.overloadpacket.__name__
        if name == "_to_copy" and result.dtype in _HALVES and args[0].dtype != result.dtype:
            TRACE.rounds_to.add(str(result.dtype).removeprefix("torch."))
        if name not in UNINITIALISED and name not in _FILLED:
            return result
        plain = type(result) is torch.Tensor and result.layout == torch.strided and "out" not in kwargs
        if not plain or result.device.type not in self._watched or not result.numel():
            return result
        if name in UNINITIALISED:
            storage_bytes(result).fill_(self._fresh)
        if kwargs.get("pin_memory"):  # A copy between bands would not be pinned.
            return result
        return self.protect(f"a new tensor of shape {list(result.shape)}", result, result.device.type)

    def breached(self) -> str | None:
        names = [self._first_breached(tensors) for tensors in self._banded.values()]
        return next(filter(None, names), None)

    def _first_breached(self, tensors: list[_Banded]) -> str | None:
        bands = [band for banded in tensors for band in (banded.before, banded.after)]
        batches = (bands[start : start + _BANDS_AT_ONCE] for start in range(0, len(bands), _BANDS_AT_ONCE))
        # One wait for all: on a GPU that many workers share, each wait is for a turn.
        if not torch.stack([(torch.cat(each) != self._outside).any() for each in batches]).any():
            return None
        found = None
        for banded in tensors:
            if bool((torch.cat([banded.before, banded.after]) != self._outside).any()):
                found = found or banded.name
                banded.before.fill_(self._outside)
                banded.after.fill_(self._outside)
        return found


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage as bytes, sharing its memory but not its version counter."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
