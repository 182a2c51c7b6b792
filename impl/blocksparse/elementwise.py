"""Element-wise ops. Absent blocks stay absent."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from impl.blocksparse.flow import fan_in
from impl.blocksparse.layout import Layout, Route, check_blocks, check_floats, check_layout, check_tensor
from impl.blocksparse.paths import on_kernels, wide


def exp(x: Tensor) -> Tensor:
    """The exponential of the present blocks."""
    if x.dim() != 3 or x.shape[1] != x.shape[2] or x.shape[1].bit_count() != 1:
        raise ValueError(f"x has the shape {tuple(x.shape)}: give square blocks whose side is a power of two")
    check_floats(x=x)
    return _Exp.apply(x)


def row_wise_add(x: Tensor, layout: Layout, y: Tensor) -> Tensor:
    """Add one value to each row. `y` is laid out as the result of `row_wise_sum`, padded or not."""
    return _row_wise(x, layout, y, 1)


def row_wise_sub(x: Tensor, layout: Layout, y: Tensor) -> Tensor:
    """Subtract one value from each row, as in `row_wise_add`."""
    return _row_wise(x, layout, y, -1)


def broadcast_add(x: Tensor, y: Tensor, layout: Layout) -> Tensor:
    """The blocks of `x[:, :, None] + y[:, None, :]` that `layout` has."""
    return _broadcast(x, y, layout, 1)


def broadcast_sub(x: Tensor, y: Tensor, layout: Layout) -> Tensor:
    """The blocks of `x[:, :, None] - y[:, None, :]` that `layout` has."""
    return _broadcast(x, y, layout, -1)


def _row_wise(x: Tensor, layout: Layout, y: Tensor, sign: int) -> Tensor:
    check_blocks("x", x, layout)
    check_floats(x=x, y=y)
    column = y[:, :, :1] if y.shape == layout.rows.blocks_shape else y
    check_tensor("y", column, (layout.rows.count, layout.block, 1), layout)
    return _Sum.apply(x, None, column, layout.row_route, sign, layout)


def _broadcast(x: Tensor, y: Tensor, layout: Layout, sign: int) -> Tensor:
    check_layout("the result", layout)
    batches, height, width = layout.dense_shape
    check_tensor("x", x, (batches, height), layout)
    check_tensor("y", y, (batches, width), layout)
    check_floats(x=x, y=y)
    rows, columns = layout.derived("broadcast", lambda: (_lines(layout, 1), _lines(layout, 2)))
    down, across = x.reshape(rows.count, layout.block, 1), y.reshape(columns.count, 1, layout.block)
    return _Sum.apply(down, rows, across, columns, sign, layout)


def _lines(layout: Layout, axis: int) -> Route:
    """Ties each block to its block row or block column, numbered through all batches."""
    lines = layout.coordinates[:, 0] * layout.shape[axis] + layout.coordinates[:, axis]
    return Route.trusting(lines, layout.shape[0] * layout.shape[axis])


class _Sum(torch.autograd.Function):
    """`x[x_route.sources] + sign * y[y_route.sources]`, broadcast. Without a route, `x` is taken as it is."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, x_route: Route | None, y: Tensor, y_route: Route, sign: int, layout: Layout
    ) -> Tensor:
        ctx.terms, ctx.sign = ((x_route, x.shape), (y_route, y.shape)), sign
        if not on_kernels(x):
            first = x if x_route is None else x[x_route.sources]
            return first.add(y[y_route.sources], alpha=sign).contiguous()
        from impl.blocksparse.kernels import elementwise

        return elementwise.add(x, x_route, y, y_route, sign, layout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def gathered(route: Route | None, shape: torch.Size) -> Tensor:
            if route is None:
                return gradient
            return fan_in(gradient, route, wide(gradient)).sum_to_size(shape).to(gradient.dtype)

        dx = gathered(*ctx.terms[0]) if ctx.needs_input_grad[0] else None
        dy = gathered(*ctx.terms[1]) * ctx.sign if ctx.needs_input_grad[2] else None
        return dx, None, dy, None, None, None


class _Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if on_kernels(x):
            from impl.blocksparse.kernels import elementwise

            y = elementwise.exp(x)
        else:
            y = x.exp().contiguous()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * gradient
