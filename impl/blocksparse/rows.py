"""Reductions along the rows of the dense tensor, over its present blocks only."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from impl.blocksparse.flow import fan_in, fan_out
from impl.blocksparse.layout import Layout, check_blocks, check_floats
from impl.blocksparse.paths import linear, on_kernels, wide


def softmax(x: Tensor, layout: Layout) -> Tensor:
    """The softmax of each row, with absent blocks as -inf. A row of nothing but -inf gives zeros."""
    check_blocks("x", x, layout)
    check_floats(x=x)
    return _Softmax.apply(x, layout)


softmax_fused = softmax


def row_wise_sum(x: Tensor, layout: Layout, slice_only: bool = False) -> tuple[Tensor, Layout]:
    """Each row's sum, in column 0 of one block per non-empty block row; `slice_only` drops the padding."""
    check_blocks("x", x, layout)
    check_floats(x=x)
    sums = linear(x, lambda x: _sums(x, layout, x.dtype), lambda gradient: _spread(gradient, layout))
    return sums if slice_only else pad(sums, (0, layout.block - 1)), layout.rows


def row_wise_max(x: Tensor, layout: Layout, slice_only: bool = False) -> tuple[Tensor, Layout]:
    """Each row's maximum, laid out as in `row_wise_sum`. Ties share the gradient."""
    check_blocks("x", x, layout)
    check_floats(x=x)
    maxima = _Maximum.apply(x, layout)
    return maxima if slice_only else pad(maxima, (0, layout.block - 1)), layout.rows


def _spread(values: Tensor, layout: Layout) -> Tensor:
    return fan_out(values.expand(-1, -1, layout.block), layout.row_route)


def _sums(x: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    if not on_kernels(x):
        return fan_in(x, layout.row_route, wide(x)).sum(dim=2, keepdim=True).to(dtype)
    from impl.blocksparse.kernels import rows

    return rows.reduce(x, layout, dtype, maximum=False)


def _maxima(x: Tensor, layout: Layout) -> Tensor:
    if not on_kernels(x):
        partial = x.amax(dim=2, keepdim=True)
        owners = layout.row_route.sources[:, None, None].expand_as(partial)
        maxima = x.new_full((layout.rows.count, layout.block, 1), -math.inf)
        return maxima.scatter_reduce_(0, owners, partial, "amax")
    from impl.blocksparse.kernels import rows

    return rows.reduce(x, layout, x.dtype, maximum=True)


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout) -> Tensor:
        maxima = _maxima(x, layout)
        ctx.layout = layout
        ctx.save_for_backward(x, maxima)
        return maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, maxima = ctx.saved_tensors
        owners = ctx.layout.row_route.sources
        winners = (x == maxima[owners]).to(x.dtype)
        shares = gradient / _sums(winners, ctx.layout, wide(x))
        return winners * shares.to(x.dtype)[owners], None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout) -> Tensor:
        if on_kernels(x):
            from impl.blocksparse.kernels import rows

            y = rows.softmax(x, layout)
        else:
            owners = layout.row_route.sources
            maxima = _maxima(x, layout)
            weights = (x.to(wide(x)) - maxima.masked_fill(maxima == -math.inf, 0)[owners]).exp()
            totals = _sums(weights, layout, weights.dtype)
            y = (weights / totals.masked_fill(totals == 0, 1)[owners]).to(x.dtype).contiguous()
        ctx.layout = layout
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        if on_kernels(y):
            from impl.blocksparse.kernels import rows

            return rows.softmax_backward(y, gradient, ctx.layout), None
        gradient = gradient.to(wide(y))
        means = _sums(gradient * y, ctx.layout, gradient.dtype)
        return (y * (gradient - means[ctx.layout.row_route.sources])).to(y.dtype), None
