"""Prepared layouts: which blocks are present, and the index tables that kernels read."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Keys may hold other layouts, so without a bound a fresh partner on every step would leak.
MOST_DERIVED = 32


def check_block(block: int, name: str = "block") -> None:
    if not isinstance(block, int) or block < 1 or block & (block - 1):
        raise ValueError(f"{name}={block!r}: the block size must be a power of two")


def segment_starts(owners: Tensor, count: int) -> Tensor:
    """For sorted `owners` below `count`: where the run of each value starts, and where the last ends."""
    return torch.searchsorted(owners.contiguous(), torch.arange(count + 1, device=owners.device))


@dataclass(frozen=True, eq=False)
class Route:
    """Ties each block of one tensor to one of the `count` source blocks of another."""

    sources: Tensor
    count: int
    members: Tensor
    """The blocks of source `s` are `members[starts[s]:starts[s + 1]]`."""
    starts: Tensor

    @classmethod
    def of(cls, sources: Tensor, count: int) -> Route:
        """The route on which block `i` has the source `sources[i]`."""
        if sources.dim() != 1 or sources.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"sources must be a vector of integers, not {sources.dtype} {tuple(sources.shape)}"
            )
        if bool(((sources < 0) | (sources >= count)).any()):
            raise ValueError(f"sources must lie in range({count})")
        return cls.trusting(sources.to(torch.int64, copy=True).contiguous(), count)

    @classmethod
    def trusting(cls, sources: Tensor, count: int) -> Route:
        """As `of`, for a contiguous int64 vector known to be in range. It does not wait for the device."""
        owners, members = sources.sort(stable=True)
        return cls(sources, count, members, segment_starts(owners, count))


class Layout:
    """A (batches, rows, columns) mask of present blocks, and the side of a block.

    Making one waits for the device, and so may the first use of each op on it. Later calls find their
    tables here. The mask is copied, so the tables cannot go stale.
    """

    def __init__(self, mask: Tensor, block: int) -> None:
        check_block(block)
        if mask.dim() != 3:
            raise ValueError(f"a layout has the shape (batches, rows, columns), not {tuple(mask.shape)}")
        if mask.dtype != torch.bool and bool(((mask != 0) & (mask != 1)).any()):
            raise ValueError("a layout holds only 0 and 1")
        self.mask = mask.to(torch.bool, memory_format=torch.contiguous_format, copy=True)
        self.block = block
        self.shape = batches, rows, columns = tuple(mask.shape)
        self.dense_shape = (batches, rows * block, columns * block)
        self.device = mask.device
        self.coordinates = self.mask.nonzero().contiguous()
        self.count = len(self.coordinates)
        self.blocks_shape = (self.count, block, block)
        self._derived: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"Layout(shape={self.shape}, block={self.block}, count={self.count})"

    @cached_property
    def slots(self) -> Tensor:
        """For each cell of the mask, the number of its block, or -1."""
        return torch.where(self.mask, self.mask.flatten().cumsum(0).view(self.shape) - 1, -1)

    @cached_property
    def rows(self) -> Layout:
        """The layout, one column wide, of the block rows that are not empty."""
        return Layout(self.mask.any(dim=2, keepdim=True), self.block)

    @cached_property
    def row_route(self) -> Route:
        """Ties each block to its row in `rows`. The blocks of a row are consecutive."""
        batch, row, _ = self.coordinates.unbind(1)
        return Route.trusting(self.rows.slots[batch, row, 0], self.rows.count)

    @cached_property
    def longest_row(self) -> int:
        return int(self.mask.sum(dim=2).max()) if self.count else 0

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, remembered under `key`."""
        if key not in self._derived:
            if len(self._derived) >= MOST_DERIVED:
                del self._derived[next(iter(self._derived))]
            self._derived[key] = build()
        return self._derived[key]


def check_tensor(name: str, x: Tensor, shape: tuple[int, ...], layout: Layout) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} has the shape {tuple(x.shape)}, but {layout} needs {shape}")
    if x.device != layout.device:
        raise ValueError(f"{name} is on {x.device}, but its layout is on {layout.device}")


def check_layout(name: str, layout: Layout) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"{name} needs a Layout, not a {type(layout).__name__}: pass Layout(mask, block)")


def check_blocks(name: str, x: Tensor, layout: Layout) -> None:
    """`x` must hold exactly the blocks of `layout`."""
    check_layout(name, layout)
    check_tensor(name, x, layout.blocks_shape, layout)


def check_partner(name: str, other: Layout, layout: Layout, shape: tuple[int, ...] | None = None) -> None:
    """`other` must have the block size and the device of `layout`, and `shape` if that is given."""
    check_layout(name, other)
    if (other.block, other.device) != (layout.block, layout.device):
        raise ValueError(
            f"{name} has blocks of {other.block} on {other.device}, not of {layout.block} on {layout.device}"
        )
    if shape is not None and other.shape != shape:
        raise ValueError(f"{name} has the shape {other.shape}, but must have {shape}")


def check_floats(**tensors: Tensor) -> None:
    dtypes = [tensor.dtype for tensor in tensors.values()]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        given = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"one floating-point dtype is needed, but {given}")
