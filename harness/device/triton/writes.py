"""Remembers which launch, program and line of a Triton kernel last wrote each element."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from harness.device.callers import callers
from harness.device.faults import Line, Site
from harness.device.memory.allocations import Allocation
from harness.device.memory.places import Lanes, Tiles
from harness.device.numbers import Array
from harness.device.triton.memory import Instruction


@dataclass(frozen=True)
class Write:
    kernel: str
    launch: int
    """It counts the process's launches of Triton kernels, from 1."""
    program: tuple[int, int, int]
    line: Line | None
    """Of the store, in the kernel."""
    launched_at: Line | None
    is_current: bool
    """False if something else, such as one of torch's operators, has changed the element since."""

    def __str__(self) -> str:
        lines = [f"launch {self.launch}, of {self.kernel}: program {self.program} wrote it"]
        lines += [self.line.quoted()] if self.line else []
        lines += ["launched at", self.launched_at.quoted()] if self.launched_at else []
        return "\n".join(
            lines + ["It has been changed since, and not by a Triton kernel."] * (not self.is_current)
        )


@dataclass(frozen=True)
class _Store:
    kernel: str
    launch: int
    grid: tuple[int, ...]
    line: Line | None
    launched_at: Line | None


class _Shadow:
    """For each element of one storage."""

    def __init__(self, allocation: Allocation, itemsize: int) -> None:
        count = allocation.nbytes // itemsize
        self.stores: dict[_Store, int] = {}
        self.store = np.zeros(count, np.int32)
        """A number from `stores`, or 0."""
        self.program = np.zeros(count, np.int64)
        self.bits = np.zeros(count, f"u{itemsize}")


_shadows: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow]" = weakref.WeakKeyDictionary()
_launches = itertools.count(1)


class WriteLog:
    """For one launch."""

    def __init__(
        self, kernel: str, grid: tuple[int, ...], lines: Callable[[Sequence[Site | None]], tuple[Line, ...]]
    ) -> None:
        self._launch = (kernel, next(_launches), grid)
        self._lines = lines
        self._caller = next(iter(callers()), None)

    def note(self, target: Allocation, op: Instruction, programs: Array, place: Tiles | Lanes) -> None:
        itemsize = op.stored.itemsize
        shadow = _shadows.get(target.storage)
        if shadow is None or (shadow.bits.itemsize, len(shadow.bits)) != (
            itemsize,
            target.nbytes // itemsize,
        ):
            shadow = _shadows[target.storage] = _Shadow(target, itemsize)
        store = _Store(*self._launch, next(iter(self._lines([op.site])), None), self._caller)
        place.write(shadow.store, np.asarray(shadow.stores.setdefault(store, len(shadow.stores) + 1)))
        place.write(shadow.program, place.for_each_lane(programs))
        place.write(shadow.bits, place.read(target.elements(shadow.bits.dtype)))


def last_write(tensor: torch.Tensor, index: Sequence[int]) -> Write | None:
    if len(index) != tensor.dim():
        raise IndexError(f"Give {tensor.dim()} indices, for one element of the shape {list(tensor.shape)}.")
    start = int(tensor.detach()[tuple(index)].storage_offset()) * tensor.itemsize
    shadow = _shadows.get(tensor.untyped_storage())
    if shadow is None:
        return None
    element = start // shadow.bits.itemsize
    if element >= len(shadow.store) or not shadow.store[element]:
        return None
    store = list(shadow.stores)[shadow.store[element] - 1]
    z, y, x = map(int, np.unravel_index(shadow.program[element], store.grid[::-1]))
    now = Allocation("", tensor.untyped_storage()).elements(shadow.bits.dtype)[element]
    return Write(
        store.kernel,
        store.launch,
        (x, y, z),
        store.line,
        store.launched_at,
        bool(now == shadow.bits[element]),
    )
