"""Counts the distinct bytes that one launch loads and stores.

A GPU's caches serve most repeated accesses, so their number follows the tile size and says little about
time. Each distinct byte has to cross the memory bus whatever the tiling is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from harness.device.backend.library import Shape, TouchedRange
from harness.device.memory.allocations import Allocation
from harness.device.memory.places import Lanes, Masked, Place, Tiles
from harness.device.numbers import Array

_LOADED = 1
_STORED = 2
_UPDATED = 4


class BytesMoved(NamedTuple):
    """The distinct bytes of one storage that a launch touched."""

    loaded: int = 0
    stored: int = 0
    accumulated: int = 0
    """Those updated by atomics, provided that some element was updated more than once."""
    itemsize: int = 1


class Footprint:
    """Keeps one byte of flags for each byte of the allocations that are touched."""

    def __init__(self) -> None:
        self._flags: dict[Allocation, Array] = {}
        self._itemsizes: dict[Allocation, int] = {}
        self._atomic_bytes: dict[Allocation, int] = {}

    def load(self, source: Allocation, place: Place, itemsize: int, programs: int) -> None:
        """What the launch has itself stored need not come from memory, and is left out."""
        if isinstance(place, Masked):
            place = place.lanes(programs)
        flags = self._by_element(source, itemsize)
        before = place.read(flags)
        not_stored = (~before & _in_each_byte(_STORED, flags)) // _STORED
        place.write(flags, before | not_stored * _LOADED)

    def store(self, target: Allocation, place: Tiles | Lanes, itemsize: int) -> None:
        self._mark(target, place, itemsize, _STORED)

    def atomic(self, target: Allocation, place: Lanes, itemsize: int) -> None:
        self.load(target, place, itemsize, programs=1)
        self._mark(target, place, itemsize, _STORED | _UPDATED)
        self._atomic_bytes[target] = self._atomic_bytes.get(target, 0) + len(place.offsets) * itemsize

    def totals(self) -> list[tuple[torch.UntypedStorage, BytesMoved]]:
        found = []
        for allocation, flags in self._flags.items():
            loaded, stored, updated = (
                int(np.count_nonzero(flags & flag)) for flag in (_LOADED, _STORED, _UPDATED)
            )
            accumulated = updated if self._atomic_bytes.get(allocation, 0) > updated else 0
            if loaded or stored:
                moved = BytesMoved(loaded, stored, accumulated, self._itemsizes[allocation])
                found.append((allocation.storage, moved))
        return found

    def touched(self) -> Iterator[TouchedRange]:
        for allocation, flags in self._flags.items():
            for flag in (_LOADED, _STORED):
                marked = flags & flag != 0
                if count := int(np.count_nonzero(marked)):
                    first = int(marked.argmax())
                    size = len(marked) - int(marked[::-1].argmax()) - first
                    shape = Shape.DENSE if count == size else Shape.STRIDED
                    yield TouchedRange(allocation.address + first, size, shape, flag == _STORED)

    def _mark(self, target: Allocation, place: Tiles | Lanes, itemsize: int, flag: int) -> None:
        flags = self._by_element(target, itemsize)
        place.write(flags, place.read(flags) | _in_each_byte(flag, flags))

    def _by_element(self, allocation: Allocation, itemsize: int) -> Array:
        """The flags as one integer for each element, so that an access indexes them as it does memory."""
        if allocation not in self._flags:
            self._flags[allocation] = np.zeros(allocation.nbytes, np.uint8)
            self._itemsizes[allocation] = itemsize
        return self._flags[allocation][: allocation.nbytes // itemsize * itemsize].view(f"u{itemsize}")


def _in_each_byte(flag: int, like: Array) -> Array:
    return np.full(like.itemsize, flag, np.uint8).view(like.dtype)
