"""Layouts derived from values, from indices or from other layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from impl.blocksparse.distribution import check_index, destinations
from impl.blocksparse.layout import Layout, check_block, check_blocks, check_layout, check_partner
from impl.blocksparse.paths import on_kernels
from impl.dispatch import use_kernels


def build_sparsity_layout(x: Tensor, block: int) -> Layout:
    """The blocks of the dense tensor `x` that hold anything but zeros. NaN is not zero."""
    _grid(x.shape, block)
    return Layout(_occupied(x, block), block)


def build_sparsity_layout_full(x: Tensor, block: int) -> Layout:
    """Every block of the dense tensor `x`."""
    return Layout(x.new_ones(_grid(x.shape, block), dtype=torch.bool), block)


def build_sparsity_layout_adaption(x: Tensor, layout: Layout, block: int) -> Layout:
    """The blocks of another size that hold anything but zeros."""
    check_blocks("x", x, layout)
    check_block(block)
    batches, rows, columns = layout.shape
    side = max(layout.block // block, 1)
    fine = layout.mask.new_zeros(batches, rows, side, columns, side)
    fine.transpose(2, 3)[layout.coordinates.unbind(1)] = _occupied(x, min(block, layout.block))
    mask = fine.view(batches, rows * side, columns * side)
    if block > layout.block:
        group = block // layout.block
        mask = _occupied(pad(mask, (0, -columns % group, 0, -rows % group)), group)
    return Layout(mask, block)


def build_distribution_layout(index: Tensor, layout: Layout, dim: int, size: Sequence[int]) -> Layout:
    """The blocks of a dense tensor of `size` that `index` points into along `dim`."""
    check_blocks("index", index, layout)
    mask = layout.mask.new_zeros(_grid(size, layout.block))
    axis = check_index(index, layout, dim, tuple(mask.shape))
    if use_kernels(index):
        from impl.blocksparse.kernels import distribution

        distribution.mark(index, layout, axis, mask)
    else:
        inside, batch, row, column = destinations(index, layout, axis, mask.shape)
        mask[batch[inside], row[inside] // layout.block, column[inside] // layout.block] = True
    return Layout(mask, layout.block)


def build_sparsity_layout_matmul(x: Layout, y: Layout) -> Layout:
    """Exactly the blocks of a product that get a term."""
    product_shape(x, y)
    return Layout(x.mask.float() @ y.mask.float() > 0, x.block)


def build_sparsity_layout_matmul_fast(x: Layout, y: Layout) -> Layout:
    """A superset of those: the row of `x` and the column of `y` both have a block."""
    product_shape(x, y)
    return Layout(x.mask.any(dim=2, keepdim=True) & y.mask.any(dim=1, keepdim=True), x.block)


def build_sparsity_layout_matmul_outer(x: Layout, y: Layout) -> Layout:
    """A wider superset: the row of `x` or the column of `y` has a block."""
    product_shape(x, y)
    return Layout(x.mask.any(dim=2, keepdim=True) | y.mask.any(dim=1, keepdim=True), x.block)


def product_shape(x: Layout, y: Layout) -> tuple[int, int, int]:
    check_layout("x", x)
    check_partner("the layout of y", y, x)
    if (x.shape[0], x.shape[2]) != y.shape[:2]:
        raise ValueError(f"layouts of the shapes {x.shape} and {y.shape} cannot be multiplied")
    return x.shape[0], x.shape[1], y.shape[2]


def covering_shape(layout: Layout, block: int) -> tuple[int, int, int]:
    """The shape of the smallest layout of another block size that covers this one."""
    batches, height, width = layout.dense_shape
    return batches, -(-height // block), -(-width // block)


def _grid(size: Sequence[int], block: int) -> tuple[int, int, int]:
    check_block(block)
    if len(size) != 3 or size[1] % block or size[2] % block:
        raise ValueError(f"the shape {tuple(size)} is not (batches, rows * {block}, columns * {block})")
    return size[0], size[1] // block, size[2] // block


def _occupied(x: Tensor, block: int) -> Tensor:
    if not on_kernels(x):
        batches, rows, columns = _grid(x.shape, block)
        return (x != 0).reshape(batches, rows, block, columns, block).any(dim=(2, 4))
    from impl.blocksparse.kernels import conversion

    return conversion.occupied(x, block)
