"""Reads and writes of single elements through an index."""

import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse.kernels.tiles import launch_tiled, own_tile
from impl.blocksparse.layout import Layout
from impl.strides import strides

# Every element has 64-bit addresses of its own, so a larger tile runs out of registers.
TILE = 32


def read(x: Tensor, layout: Layout, axis: int, index: Tensor, index_layout: Layout) -> Tensor:
    out = x.new_empty(index.shape)
    where = (index, *strides(index), index_layout.coordinates, *layout.shape, layout.slots)
    launch_tiled(read_kernel, len(index), layout.block, *where, x, *strides(x), out, largest=TILE, AXIS=axis)
    return out


def write(
    x: Tensor, layout: Layout, axis: int, index: Tensor, out: Tensor, target: Layout, add: bool
) -> None:
    where = (index, *strides(index), layout.coordinates, *target.shape, target.slots)
    launch_tiled(
        write_kernel, len(x), layout.block, *where, x, *strides(x), out, largest=TILE, AXIS=axis, ADD=add
    )


def mark(index: Tensor, layout: Layout, axis: int, mask: Tensor) -> None:
    where = (index, *strides(index), layout.coordinates, *mask.shape)
    launch_tiled(mark_kernel, len(index), layout.block, *where, mask, largest=TILE, AXIS=axis)


@triton.jit
def locate(
    named: tl.tensor,
    place: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    batches: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    AXIS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each index: whether it is in range, its cell in the other layout, and its row and column there."""
    named = named.to(tl.int64)
    batch = tl.load(place)
    row = tl.load(place + 1)
    column = tl.load(place + 2)
    if AXIS == 0:
        inside = named < batches
        batch = named
    elif AXIS == 1:
        row, rows = named // BLOCK, named % BLOCK
        inside = row < height
    else:
        column, columns = named // BLOCK, named % BLOCK
        inside = column < width
    return inside & (named >= 0), (batch * height + row) * width + column, rows, columns


@triton.jit
def read_kernel(
    index: tl.tensor,
    index_block: tl.tensor,
    index_row: tl.tensor,
    index_column: tl.tensor,
    coordinates: tl.tensor,
    batches: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out: tl.tensor,
    AXIS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out = x at index, or 0. Reads index once, reads x at random, writes out once."""
    slot, rows, columns = own_tile(BLOCK, TILE)
    named = tl.load(index + slot * index_block + rows * index_row + columns * index_column)
    inside, cell, row, column = locate(
        named, coordinates + 3 * slot, rows, columns, batches, height, width, AXIS, BLOCK
    )
    source = tl.load(slots + cell, inside, -1)
    values = tl.load(x + source * x_block + row * x_row + column * x_column, source >= 0, 0.0)
    tl.store(out + (slot * BLOCK + rows) * BLOCK + columns, values)


@triton.jit
def write_kernel(
    index: tl.tensor,
    index_block: tl.tensor,
    index_row: tl.tensor,
    index_column: tl.tensor,
    coordinates: tl.tensor,
    batches: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out: tl.tensor,
    AXIS: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out at index = x, or += x. Reads index and x once; one random store or atomic per element."""
    slot, rows, columns = own_tile(BLOCK, TILE)
    named = tl.load(index + slot * index_block + rows * index_row + columns * index_column)
    inside, cell, row, column = locate(
        named, coordinates + 3 * slot, rows, columns, batches, height, width, AXIS, BLOCK
    )
    target = tl.load(slots + cell, inside, -1)
    values = tl.load(x + slot * x_block + rows * x_row + columns * x_column)
    addresses = out + (target * BLOCK + row) * BLOCK + column
    if ADD:
        tl.atomic_add(addresses, values.to(tl.float32), target >= 0, sem="relaxed")
    else:
        tl.store(addresses, values, target >= 0)


@triton.jit
def mark_kernel(
    index: tl.tensor,
    index_block: tl.tensor,
    index_row: tl.tensor,
    index_column: tl.tensor,
    coordinates: tl.tensor,
    batches: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    AXIS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sets mask at every cell that index points into. Reads index once."""
    slot, rows, columns = own_tile(BLOCK, TILE)
    named = tl.load(index + slot * index_block + rows * index_row + columns * index_column)
    inside, cell, _, _ = locate(
        named, coordinates + 3 * slot, rows, columns, batches, height, width, AXIS, BLOCK
    )
    tl.store(mask + cell, inside, inside)
