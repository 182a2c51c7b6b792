"""The product of two block-sparse tensors, on a chosen output layout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from impl.blocksparse.builders import product_shape
from impl.blocksparse.layout import Layout, check_blocks, check_floats, check_partner, segment_starts
from impl.blocksparse.paths import on_kernels, wide

SMALLEST_DOT = 16


@dataclass(frozen=True, eq=False)
class Terms:
    """Term `t` adds `x[left[t]] @ y[right[t]]` to the output block `owners[t]`. They are sorted by owner."""

    left: Tensor
    right: Tensor
    owners: Tensor
    starts: Tensor


def matmul(
    x: Tensor, x_layout: Layout, y: Tensor, y_layout: Layout, layout: Layout, tf32: bool = True
) -> Tensor:
    """The blocks of `x @ y` that `layout` has. With `tf32`, the kernel cuts float32 factors to tf32."""
    check_blocks("x", x, x_layout)
    check_blocks("y", y, y_layout)
    check_floats(x=x, y=y)
    check_partner("the output layout", layout, x_layout, product_shape(x_layout, y_layout))
    return _Product.apply(x, x_layout, y, y_layout, layout, tf32)


def _terms(x_slots: Tensor, y_slots: Tensor, layout: Layout) -> Terms:
    batch, row, column = layout.coordinates.unbind(1)
    owners, inner = ((x_slots >= 0)[batch, row] & (y_slots.mT >= 0)[batch, column]).nonzero().unbind(1)
    batch, row, column = layout.coordinates[owners].unbind(1)
    left, right = x_slots[batch, row, inner], y_slots[batch, inner, column]
    return Terms(left, right, owners, segment_starts(owners, layout.count))


def _multiply(x: Tensor, y: Tensor, terms: Terms, layout: Layout, tf32: bool) -> Tensor:
    if on_kernels(x) and layout.block >= SMALLEST_DOT:
        from impl.blocksparse.kernels import product

        return product.multiply(x, y, terms.left, terms.right, terms.starts, layout, tf32)
    with torch.autocast(x.device.type, enabled=False):
        products = x[terms.left].to(wide(x)) @ y[terms.right].to(wide(x))
    return products.new_zeros(layout.blocks_shape).index_add_(0, terms.owners, products).to(x.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, x_layout: Layout, y: Tensor, y_layout: Layout, layout: Layout, tf32: bool
    ) -> Tensor:
        ctx.layouts, ctx.tf32 = (x_layout, y_layout, layout), tf32
        ctx.save_for_backward(x, y)
        key = ("x @ y", x_layout, y_layout)
        terms = layout.derived(key, lambda: _terms(x_layout.slots, y_layout.slots, layout))
        return _multiply(x, y, terms, layout, tf32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Transposing the slots and the strides transposes a factor without moving it."""
        x, y = ctx.saved_tensors
        x_layout, y_layout, layout = ctx.layouts
        dx = dy = None
        if ctx.needs_input_grad[0]:
            key = ("dx", x_layout, y_layout)
            terms = layout.derived(key, lambda: _terms(layout.slots, y_layout.slots.mT, x_layout))
            dx = _multiply(gradient, y.mT, terms, x_layout, ctx.tf32)
        if ctx.needs_input_grad[2]:
            key = ("dy", x_layout, y_layout)
            terms = layout.derived(key, lambda: _terms(x_layout.slots.mT, layout.slots, y_layout))
            dy = _multiply(x.mT, gradient, terms, y_layout, ctx.tf32)
        return dx, None, dy, None, None, None
