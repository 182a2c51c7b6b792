"""Element-wise kernels."""

import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse.kernels.tiles import launch_tiled, own_tile
from impl.blocksparse.layout import Layout, Route
from impl.strides import strides


def exp(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    launch_tiled(exp_kernel, len(x), x.shape[1], x, *strides(x), out)
    return out


def add(x: Tensor, x_route: Route | None, y: Tensor, y_route: Route, sign: int, layout: Layout) -> Tensor:
    out = x.new_empty(layout.blocks_shape)
    x, y = (term.expand(-1, layout.block, layout.block) for term in (x, y))
    x_sources = None if x_route is None else x_route.sources
    arguments = (x, *strides(x), x_sources, y, *strides(y), y_route.sources, out)
    launch_tiled(add_kernel, layout.count, layout.block, *arguments, SIGN=sign)
    return out


@triton.jit
def exp_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out = exp(x). One read and one write."""
    slot, rows, columns = own_tile(BLOCK, TILE)
    values = tl.load(x + slot * x_block + rows * x_row + columns * x_column).to(tl.float32)
    tl.store(out + (slot * BLOCK + rows) * BLOCK + columns, tl.exp(values).to(out.dtype.element_ty))


@triton.jit
def add_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    x_sources: tl.tensor,
    y: tl.tensor,
    y_block: tl.tensor,
    y_row: tl.tensor,
    y_column: tl.tensor,
    y_sources: tl.tensor,
    out: tl.tensor,
    SIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[i] = x[x_sources[i]] + SIGN * y[y_sources[i]]. One write; a broadcast term is read from cache."""
    slot, rows, columns = own_tile(BLOCK, TILE)
    x_slot = slot
    if x_sources is not None:
        x_slot = tl.load(x_sources + slot)
    first = tl.load(x + x_slot * x_block + rows * x_row + columns * x_column).to(tl.float32)
    second = tl.load(y + tl.load(y_sources + slot) * y_block + rows * y_row + columns * y_column)
    total = first + SIGN * second.to(tl.float32)
    tl.store(out + (slot * BLOCK + rows) * BLOCK + columns, total.to(out.dtype.element_ty))
