"""What a register holds while a group of programs runs.

An array has the programs as its first axis. Any axis along which it does not vary may have size 1, so a
splat or a broadcast costs nothing, and a value that all programs share is computed once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.device.memory.allocations import Allocation
from harness.device.numbers import Array

_LIMITS = {4: 2**31, 8: 2**62}
_FEW = 64
"""Python finds the extremes of this many numbers sooner than numpy starts a reduction."""


class Affine:
    """Integers of the form `base[program] + sum(stride * index)`, as nearly all offsets are.

    Keeping that form makes a bounds check two comparisons and a load one copy. The values are exact: an
    operation that could overflow gives an array instead. numpy converts it wherever an array is needed.
    """

    __slots__ = ("_array", "base", "dtype", "high", "low", "sizes", "strides")

    def __init__(
        self, base: Array, strides: tuple[int, ...], sizes: tuple[int, ...], low: int, high: int, dtype: Any
    ) -> None:
        self.base = base
        """int64, with one entry or one for each program."""
        self.strides = strides
        self.sizes = sizes
        """1 wherever the stride is 0."""
        self.low = low
        self.high = high
        """No value is outside these bounds."""
        self.dtype = dtype
        self._array: Array | None = None

    @staticmethod
    def splat(scalars: Array, rank: int) -> "Affine":
        if len(scalars) <= _FEW:
            listed = scalars.tolist()
            low = min(listed)
            high = max(listed)
        else:
            low = int(scalars.min())
            high = int(scalars.max())
        return Affine(scalars.astype(np.int64), (0,) * rank, (1,) * rank, low, high, scalars.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._array is None:
            rank = len(self.sizes)
            pattern: Any = 0
            for axis, (stride, size) in enumerate(zip(self.strides, self.sizes, strict=True)):
                if size > 1:
                    pattern = pattern + (np.arange(size) * stride).reshape(-1, *(1,) * (rank - axis - 1))
            base = self.base.astype(self.dtype).reshape(-1, *(1,) * rank)
            self._array = base + np.asarray(pattern).astype(self.dtype)
        return self._array if dtype is None else self._array.astype(dtype)

    def fits(self, low: int, high: int) -> bool:
        limit = _LIMITS[self.dtype.itemsize]
        return -limit <= low and high < limit

    def plus(self, other: "Affine") -> "Affine | None":
        low = self.low + other.low
        high = self.high + other.high
        if not self.fits(low, high):
            return None
        if not any(other.strides):  # Most sums add a scalar.
            return Affine(self.base + other.base, self.strides, self.sizes, low, high, self.dtype)
        if not any(self.strides):
            return Affine(self.base + other.base, other.strides, other.sizes, low, high, self.dtype)
        strides = tuple(map(int.__add__, self.strides, other.strides))
        sizes = tuple(map(max, self.sizes, other.sizes))
        if 0 in strides:
            sizes = tuple(size if stride else 1 for stride, size in zip(strides, sizes, strict=True))
        return Affine(self.base + other.base, strides, sizes, low, high, self.dtype)

    def times(self, factor: int) -> "Affine | None":
        low, high = sorted((self.low * factor, self.high * factor))
        if not factor or not self.fits(low, high):
            return None
        strides = tuple(stride * factor for stride in self.strides)
        return Affine(self.base * factor, strides, self.sizes, low, high, self.dtype)

    def with_base(self, base: Array) -> "Affine":
        """For some of its programs, so the bounds still hold."""
        return Affine(base, self.strides, self.sizes, self.low, self.high, self.dtype)

    def widened(self) -> "Affine":
        return Affine(self.base, self.strides, self.sizes, self.low, self.high, np.dtype(np.int64))

    def with_axis(self, axis: int) -> "Affine":
        strides = (*self.strides[:axis], 0, *self.strides[axis:])
        sizes = (*self.sizes[:axis], 1, *self.sizes[axis:])
        return Affine(self.base, strides, sizes, self.low, self.high, self.dtype)


class Pointer(NamedTuple):
    allocation: Allocation | None
    """None for a pointer that was made from an integer, or whose lanes come from several tensors."""
    offsets: Any
    """int64, in elements from the start of the allocation, or else from address 0."""
    itemsize: int

    def without_origin(self) -> "Pointer":
        if self.allocation is None:
            return self
        return Pointer(
            None, np.asarray(self.offsets) + self.allocation.address // self.itemsize, self.itemsize
        )


class Descriptor(NamedTuple):
    base: Pointer
    shape: tuple[Array, ...]
    strides: tuple[Array, ...]
    pads_with_nan: bool
    rounds_to_tf32: bool = False


def expanded(value: Any, shape: Sequence[int]) -> Array:
    """With the tensor's own axes at their full size."""
    array = np.asarray(value)
    full = (len(array), *shape)
    return array if array.shape == full else np.broadcast_to(array, full)


def rearranged(function: Callable[..., Array], *values: Any) -> Any:
    """Applies a function that only moves elements, to arrays or to pointers."""
    first = values[0]
    if not isinstance(first, Pointer):
        return function(*map(np.asarray, values))
    if any(value.allocation is not first.allocation for value in values):
        values = tuple(value.without_origin() for value in values)
    return Pointer(
        values[0].allocation, function(*(np.asarray(value.offsets) for value in values)), first.itemsize
    )


def taken(value: Any, rows: Array) -> Any:
    """The value for some of a group's programs."""
    if isinstance(value, np.ndarray):
        return value if len(value) == 1 else value[rows]
    if isinstance(value, Affine):
        return value if len(value.base) == 1 else value.with_base(value.base[rows])
    if isinstance(value, Pointer):
        return Pointer(value.allocation, taken(value.offsets, rows), value.itemsize)
    if isinstance(value, Descriptor):
        shape, strides = (tuple(taken(each, rows) for each in part) for part in (value.shape, value.strides))
        return value._replace(base=taken(value.base, rows), shape=shape, strides=strides)
    return value


def merged(values: Sequence[Any], counts: Sequence[int]) -> Any:
    """One value for the programs of several groups, which have these counts."""
    first = values[0]
    if all(value is first for value in values):
        return first
    if isinstance(first, Descriptor):
        base = merged([value.base for value in values], counts)
        shape = tuple(merged(each, counts) for each in zip(*(value.shape for value in values), strict=True))
        strides = tuple(
            merged(each, counts) for each in zip(*(value.strides for value in values), strict=True)
        )
        return first._replace(base=base, shape=shape, strides=strides)
    if isinstance(first, Pointer):
        if any(value.allocation is not first.allocation for value in values):
            values = [value.without_origin() for value in values]
        return Pointer(
            values[0].allocation, merged([value.offsets for value in values], counts), first.itemsize
        )
    if all(isinstance(value, Affine) and value.strides == first.strides for value in values):
        low = min(value.low for value in values)
        high = max(value.high for value in values)
        base = _stacked([value.base for value in values], counts)
        return Affine(base, first.strides, first.sizes, low, high, first.dtype)
    return _stacked([np.asarray(value) for value in values], counts)


def _stacked(arrays: Sequence[Array], counts: Sequence[int]) -> Array:
    shape = tuple(map(max, *(array.shape[1:] for array in arrays)))
    result = np.empty((sum(counts), *shape), arrays[0].dtype)
    start = 0
    for array, count in zip(arrays, counts, strict=True):
        result[start : start + count] = array
        start += count
    return result
