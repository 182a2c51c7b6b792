"""Kernels that hold whole rows of the dense tensor. The blocks of a row are consecutive."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse.kernels.tiles import launch
from impl.blocksparse.layout import Layout
from impl.strides import strides

# The widest row that stays in registers. A longer one is walked in chunks, and read twice.
WIDEST = 8192
# The elements that a program holds when rows are narrow enough to take several.
ELEMENTS = 4096


def softmax(x: Tensor, layout: Layout) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(softmax_kernel, layout, x, *strides(x), out, WHOLE=_fits(layout))
    return out


def softmax_backward(y: Tensor, gradient: Tensor, layout: Layout) -> Tensor:
    out = y.new_empty(y.shape)
    _launch(softmax_backward_kernel, layout, gradient, *strides(gradient), y, out, WHOLE=_fits(layout))
    return out


def reduce(x: Tensor, layout: Layout, dtype: torch.dtype, maximum: bool) -> Tensor:
    out = x.new_empty((layout.rows.count, layout.block, 1), dtype=dtype)
    _launch(reduce_kernel, layout, x, *strides(x), out, MAXIMUM=maximum)
    return out


def _fits(layout: Layout) -> bool:
    return layout.longest_row * layout.block <= WIDEST


def _launch(kernel: Any, layout: Layout, *arguments: Any, **constants: Any) -> None:
    block = layout.block
    width = max(min(1 << (layout.longest_row * block - 1).bit_length(), WIDEST), block)
    height = min(max(ELEMENTS // width, 1), block)
    warps = 8 if height * width > ELEMENTS else 4
    programs = layout.rows.count * (block // height)
    sizes = {"BLOCK": block, "HEIGHT": height, "WIDTH": width}
    launch(kernel, programs, *arguments, layout.row_route.starts, num_warps=warps, **sizes, **constants)


@triton.jit
def own_rows(
    starts: tl.tensor, BLOCK: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's range of blocks, its rows in a block, and each lane's block offset and column."""
    program = tl.program_id(0).to(tl.int64)
    row = program // (BLOCK // HEIGHT)
    rows = program % (BLOCK // HEIGHT) * HEIGHT + tl.arange(0, HEIGHT)
    lanes = tl.arange(0, WIDTH)[None, :]
    ahead, columns = (lanes // BLOCK).to(tl.int64), (lanes % BLOCK).to(tl.int64)
    return tl.load(starts + row), tl.load(starts + row + 1), rows[:, None], ahead, columns


@triton.jit
def chunk(
    lines: tl.tensor, step: tl.tensor, slots: tl.tensor, end: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    return tl.load(lines + slots * step, slots < end, other).to(tl.float32)


@triton.jit
def finite(maxima: tl.tensor) -> tl.tensor:
    """A shift that turns a row of -inf into zeros, not NaN."""
    return tl.where(maxima == float("-inf"), 0.0, maxima)


@triton.jit
def softmax_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out = exp(x - max) / sum along each row. One read (two unless WHOLE) and one write."""
    start, end, rows, ahead, columns = own_rows(starts, BLOCK, HEIGHT, WIDTH)
    lines = x + rows * x_row + columns * x_column
    out_lines = out + rows * BLOCK + columns
    if WHOLE:
        slots = start + ahead
        values = chunk(lines, x_block, slots, end, float("-inf"))
        weights = tl.exp(values - finite(tl.max(values, 1, keep_dims=True)))
        total = tl.sum(weights, 1, keep_dims=True)
        weights *= 1 / tl.where(total == 0, 1.0, total)
        tl.store(out_lines + slots * (BLOCK * BLOCK), weights.to(out.dtype.element_ty), slots < end)
    else:
        maxima = tl.full((HEIGHT, 1), float("-inf"), tl.float32)
        total = tl.zeros((HEIGHT, 1), tl.float32)
        at = start
        while at < end:
            values = chunk(lines, x_block, at + ahead, end, float("-inf"))
            raised = tl.maximum(maxima, tl.max(values, 1, keep_dims=True))
            total *= tl.exp(maxima - finite(raised))
            total += tl.sum(tl.exp(values - finite(raised)), 1, keep_dims=True)
            maxima = raised
            at += WIDTH // BLOCK
        scale = 1 / tl.where(total == 0, 1.0, total)
        while start < end:
            slots = start + ahead
            weights = tl.exp(chunk(lines, x_block, slots, end, float("-inf")) - finite(maxima)) * scale
            tl.store(out_lines + slots * (BLOCK * BLOCK), weights.to(out.dtype.element_ty), slots < end)
            start += WIDTH // BLOCK


@triton.jit
def softmax_backward_kernel(
    g: tl.tensor,
    g_block: tl.tensor,
    g_row: tl.tensor,
    g_column: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out = y * (g - sum(g * y)) along each row. Reads g and y once (twice unless WHOLE), writes out once."""
    start, end, rows, ahead, columns = own_rows(starts, BLOCK, HEIGHT, WIDTH)
    g_lines = g + rows * g_row + columns * g_column
    within = rows * BLOCK + columns
    if WHOLE:
        slots = start + ahead
        upstream = chunk(g_lines, g_block, slots, end, 0.0)
        weights = chunk(y + within, BLOCK * BLOCK, slots, end, 0.0)
        result = weights * (upstream - tl.sum(upstream * weights, 1, keep_dims=True))
        tl.store(out + within + slots * (BLOCK * BLOCK), result.to(out.dtype.element_ty), slots < end)
    else:
        mean = tl.zeros((HEIGHT, 1), tl.float32)
        at = start
        while at < end:
            upstream = chunk(g_lines, g_block, at + ahead, end, 0.0)
            weights = chunk(y + within, BLOCK * BLOCK, at + ahead, end, 0.0)
            mean += tl.sum(upstream * weights, 1, keep_dims=True)
            at += WIDTH // BLOCK
        while start < end:
            slots = start + ahead
            upstream = chunk(g_lines, g_block, slots, end, 0.0)
            result = chunk(y + within, BLOCK * BLOCK, slots, end, 0.0) * (upstream - mean)
            tl.store(out + within + slots * (BLOCK * BLOCK), result.to(out.dtype.element_ty), slots < end)
            start += WIDTH // BLOCK


@triton.jit
def reduce_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    MAXIMUM: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out = the sum or the maximum of each row. Reads x once."""
    at, end, rows, ahead, columns = own_rows(starts, BLOCK, HEIGHT, WIDTH)
    lines = x + rows * x_row + columns * x_column
    NEUTRAL: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    result = tl.full((HEIGHT, 1), NEUTRAL, tl.float32)
    nans = tl.zeros((HEIGHT, 1), tl.float32)
    while at < end:
        values = chunk(lines, x_block, at + ahead, end, NEUTRAL)
        if MAXIMUM:
            # tl.max skips NaN, where torch's maximum keeps it.
            nans += tl.sum(tl.where(values == values, 0.0, values), 1, keep_dims=True)
            result = tl.maximum(result, tl.max(values, 1, keep_dims=True))
        else:
            result += tl.sum(values, 1, keep_dims=True)
        at += WIDTH // BLOCK
    first = tl.program_id(0).to(tl.int64) * HEIGHT
    result = tl.where(nans == 0, result, nans)
    tl.store(out + first + tl.arange(0, HEIGHT)[:, None], result.to(out.dtype.element_ty))
