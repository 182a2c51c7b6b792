"""Copies and sums of whole blocks along a route."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse.kernels.tiles import launch_tiled, own_tile
from impl.blocksparse.layout import Route
from impl.strides import strides


def fan_out(x: Tensor, route: Route) -> Tensor:
    block = x.shape[1]
    out = x.new_empty((route.sources.shape[0], block, block))
    launch_tiled(fan_out_kernel, route.count, block, x, *strides(x), route.starts, route.members, out)
    return out


def fan_in(x: Tensor, route: Route, dtype: torch.dtype) -> Tensor:
    block = x.shape[1]
    out = x.new_empty((route.count, block, block), dtype=dtype)
    launch_tiled(fan_in_kernel, route.count, block, x, *strides(x), route.starts, route.members, out)
    return out


@triton.jit
def fan_out_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[m] = x[s] for each member m of s. Reads x once, however often it repeats; writes out once."""
    source, rows, columns = own_tile(BLOCK, TILE)
    at, end = tl.load(starts + source), tl.load(starts + source + 1)
    values = tl.load(x + source * x_block + rows * x_row + columns * x_column)
    while at < end:
        tl.store(out + (tl.load(members + at) * BLOCK + rows) * BLOCK + columns, values)
        at += 1


@triton.jit
def fan_in_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[s] = sum of x[m] over the members m of s. Reads x once and writes out once, without atomics."""
    source, rows, columns = own_tile(BLOCK, TILE)
    at, end = tl.load(starts + source), tl.load(starts + source + 1)
    tile = x + rows * x_row + columns * x_column
    total = tl.zeros((TILE, TILE), tl.float32)
    # The first member is copied, not added to zero, which would lose the sign of -0.
    if at < end:
        total = tl.load(tile + tl.load(members + at) * x_block).to(tl.float32)
    at += 1
    while at < end:
        total += tl.load(tile + tl.load(members + at) * x_block).to(tl.float32)
        at += 1
    tl.store(out + (source * BLOCK + rows) * BLOCK + columns, total.to(out.dtype.element_ty))
