"""Between dense tensors and blocks, and between block sizes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse.kernels.tiles import LARGEST_TILE, launch_tiled, own_tile
from impl.blocksparse.layout import Layout
from impl.strides import strides


def pack(x: Tensor, layout: Layout) -> Tensor:
    out = x.new_empty(layout.blocks_shape)
    launch_tiled(pack_kernel, layout.count, layout.block, x, *strides(x), layout.coordinates, out)
    return out


def unpack(x: Tensor, layout: Layout, fill: float) -> Tensor:
    out = x.new_empty(layout.dense_shape)
    batches, rows, columns = layout.shape
    arguments = (x, *strides(x), layout.slots, columns, float(fill), out)
    launch_tiled(unpack_kernel, batches * rows * columns, layout.block, *arguments)
    return out


def reblock(x: Tensor, layout: Layout, target: Layout) -> Tensor:
    out = x.new_empty(target.blocks_shape)
    arguments = (x, *strides(x), layout.slots, *layout.shape[1:], target.coordinates, out)
    largest = min(layout.block, LARGEST_TILE)
    launch_tiled(reblock_kernel, target.count, target.block, *arguments, largest=largest, FROM=layout.block)
    return out


def occupied(x: Tensor, block: int) -> Tensor:
    batches, rows, columns = len(x), x.shape[1] // block, x.shape[2] // block
    mask = x.new_zeros((batches, rows, columns), dtype=torch.bool)
    launch_tiled(occupied_kernel, mask.numel(), block, x, *strides(x), rows, columns, mask)
    return mask


@triton.jit
def pack_kernel(
    x: tl.tensor,
    x_batch: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    coordinates: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[i] = the block of x at coordinates[i]. Reads the present blocks once and writes them once."""
    slot, rows, columns = own_tile(BLOCK, TILE)
    batch = tl.load(coordinates + 3 * slot)
    top = tl.load(coordinates + 3 * slot + 1) * BLOCK
    left = tl.load(coordinates + 3 * slot + 2) * BLOCK
    values = tl.load(x + batch * x_batch + (top + rows) * x_row + (left + columns) * x_column)
    tl.store(out + (slot * BLOCK + rows) * BLOCK + columns, values)


@triton.jit
def unpack_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each cell of out = its block of x, or fill. Reads x once and writes out once, with no fill before."""
    cell, rows, columns = own_tile(BLOCK, TILE)
    slot = tl.load(slots + cell)
    if slot >= 0:
        values = tl.load(x + slot * x_block + rows * x_row + columns * x_column)
    else:
        values = tl.full((TILE, TILE), fill, tl.float32).to(out.dtype.element_ty)
    tl.store(out + ((cell // width * BLOCK + rows) * width + cell % width) * BLOCK + columns, values)


@triton.jit
def reblock_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    slots: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    coordinates: tl.tensor,
    out: tl.tensor,
    FROM: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[i] = the same area of x, whose blocks have the side FROM, or 0. One read and one write at most.

    TILE divides both sides, so a tile lies within one block of each tensor.
    """
    slot, rows, columns = own_tile(BLOCK, TILE)
    batch = tl.load(coordinates + 3 * slot)
    top = tl.load(coordinates + 3 * slot + 1) * BLOCK + tl.min(rows)
    left = tl.load(coordinates + 3 * slot + 2) * BLOCK + tl.min(columns)
    row, column = top // FROM, left // FROM
    source = tl.load(slots + (batch * height + row) * width + column, (row < height) & (column < width), -1)
    x_rows = top % FROM + tl.arange(0, TILE)[:, None]
    x_columns = left % FROM // TILE * TILE + tl.arange(0, TILE)[None, :]
    values = tl.load(x + source * x_block + x_rows * x_row + x_columns * x_column, source >= 0, 0.0)
    tl.store(out + (slot * BLOCK + rows) * BLOCK + columns, values)


@triton.jit
def occupied_kernel(
    x: tl.tensor,
    x_batch: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sets mask where a block of the dense x is not all zeros. Reads x once."""
    cell, rows, columns = own_tile(BLOCK, TILE)
    batch, top, left = cell // width // height, cell // width % height * BLOCK, cell % width * BLOCK
    values = tl.load(x + batch * x_batch + (top + rows) * x_row + (left + columns) * x_column)
    found = tl.max(tl.where(values.to(tl.float32) == 0, 0, 1)) > 0
    tl.store(mask + cell, found, found)
