"""Which elements of one allocation an access touches. Each has been checked before a place is made of it."""

import math
from typing import Any, NamedTuple

import numpy as np

from harness.device.numbers import Array


class Tiles(NamedTuple):
    """For each program a whole tile with fixed strides. It needs no index for each lane."""

    starts: Array
    strides: tuple[int, ...]
    sizes: tuple[int, ...]

    def _all_tiles(self, array: Array) -> Array:
        """A view whose first index is a tile's start."""
        span = sum(stride * (size - 1) for stride, size in zip(self.strides, self.sizes, strict=True))
        strides = tuple(stride * array.itemsize for stride in (1, *self.strides))
        return np.ndarray((len(array) - span, *self.sizes), array.dtype, array.view(np.uint8), 0, strides)

    def read(self, array: Array) -> Array:
        return self._all_tiles(array)[self.starts]

    def write(self, array: Array, values: Array) -> None:
        self._all_tiles(array)[self.starts] = values

    def for_each_lane(self, by_program: Array) -> Array:
        return by_program.reshape(-1, *(1,) * len(self.sizes))

    def lanes(self, programs: int) -> "Lanes":
        offsets = np.broadcast_to(self.starts, programs)
        for stride, size in zip(self.strides, self.sizes, strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride
        return Lanes(offsets.reshape(-1), np.arange(programs).repeat(math.prod(self.sizes)))


class Lanes(NamedTuple):
    """A list of elements, in the order of their programs."""

    offsets: Array
    rows: Array
    """For each, its program's index in the group."""

    @staticmethod
    def of(offsets: Array, mask: Array | None, shape: tuple[int, ...]) -> "Lanes":
        """`shape` has the programs first."""
        full = np.broadcast_to(offsets, shape)
        if mask is None:
            return Lanes(full.reshape(-1), np.arange(shape[0]).repeat(math.prod(shape[1:])))
        active = np.broadcast_to(mask, shape)
        return Lanes(full[active], np.arange(shape[0]).repeat(active.reshape(shape[0], -1).sum(1)))

    def read(self, array: Array) -> Array:
        return array.take(self.offsets)

    def write(self, array: Array, values: Array) -> None:
        array[self.offsets] = values

    def for_each_lane(self, by_program: Array) -> Array:
        return by_program[self.rows]

    def lanes(self, programs: int) -> "Lanes":
        return self


class Masked(NamedTuple):
    """The lanes of a load, which are only listed if its allocation turns out to be written as well."""

    offsets: Any
    mask: Array | None

    def lanes(self, programs: int) -> Lanes:
        offsets = np.asarray(self.offsets)
        shape = offsets.shape if self.mask is None else np.broadcast_shapes(offsets.shape, self.mask.shape)
        return Lanes.of(offsets, self.mask, (programs, *shape[1:]))


Place = Tiles | Lanes | Masked
