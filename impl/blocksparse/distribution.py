"""`torch.gather` and `torch.scatter` on blocks.

An index into an absent block, or outside the tensor, reads zero and writes nothing. Refusing it would
mean waiting for the device on every call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from impl.blocksparse.layout import Layout, check_blocks, check_partner
from impl.blocksparse.paths import linear, on_kernels, wide


def gather(x: Tensor, layout: Layout, dim: int, index: Tensor, index_layout: Layout) -> Tensor:
    """The elements of `x` that `index` names along `dim`, in the layout of `index`."""
    check_blocks("x", x, layout)
    check_blocks("index", index, index_layout)
    check_partner("index_layout", index_layout, layout)
    axis = check_index(index, index_layout, dim, layout.shape)
    return linear(
        x,
        lambda x, index: _read(x, layout, axis, index, index_layout),
        lambda gradient, index: _write(gradient, index_layout, axis, index, layout, add=True),
        index,
    )


def scatter(x: Tensor, layout: Layout, dim: int, index: Tensor, target: Layout) -> Tensor:
    """Zeros in the layout `target`, with `x` written where `index` says. Of colliding writes, any may win."""
    return scatter_reduce(x, layout, dim, index, target, "none")


def scatter_reduce(
    x: Tensor, layout: Layout, dim: int, index: Tensor, target: Layout, reduce: str = "sum"
) -> Tensor:
    """As `scatter`, but colliding writes add up."""
    if reduce not in ("sum", "none"):
        raise ValueError(f"reduce={reduce!r}: give 'sum' or 'none'")
    check_blocks("x", x, layout)
    check_blocks("index", index, layout)
    check_partner("target", target, layout)
    axis = check_index(index, layout, dim, target.shape)
    return linear(
        x,
        lambda x, index: _write(x, layout, axis, index, target, add=reduce == "sum"),
        lambda gradient, index: _read(gradient, target, axis, index, layout),
        index,
    )


def check_index(index: Tensor, layout: Layout, dim: int, shape: tuple[int, ...]) -> int:
    """`dim` as an axis, once `index` is known to be fit for indexing a layout of this shape."""
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index is {index.dtype}, but must be int32 or int64")
    if dim not in range(-3, 3):
        raise ValueError(f"dim={dim}: a block-sparse tensor has three dimensions")
    if any(layout.shape[axis] > shape[axis] for axis in range(3) if axis != dim % 3):
        raise ValueError(f"the index's layout {layout.shape} may exceed {shape} only along dim {dim}")
    return dim % 3


def destinations(index: Tensor, layout: Layout, axis: int, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """For each index: whether it is inside a layout of this shape, and its batch, row and column there."""
    batch, row, column = layout.coordinates[:, :, None, None].unbind(1)
    within = torch.arange(layout.block, device=index.device)
    position = [batch, row * layout.block + within[:, None], column * layout.block + within]
    position[axis] = index.long()
    inside = (index >= 0) & (position[axis] < shape[axis] * (layout.block if axis else 1))
    return inside, *torch.broadcast_tensors(*position)


def _links(index: Tensor, layout: Layout, axis: int, other: Layout) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Which indices reach a block of `other`, and the element that each of those reaches."""
    inside, *position = destinations(index, layout, axis, other.shape)
    batch, row, column = (part[inside] for part in position)
    slot = other.slots[batch, row // other.block, column // other.block]
    present = slot >= 0
    reached = inside.masked_scatter(inside, present)
    return reached, (slot[present], row[present] % other.block, column[present] % other.block)


def _read(x: Tensor, layout: Layout, axis: int, index: Tensor, index_layout: Layout) -> Tensor:
    if not on_kernels(x):
        reached, elements = _links(index, index_layout, axis, layout)
        return x.new_zeros(index.shape).index_put_((reached,), x[elements])
    from impl.blocksparse.kernels import distribution

    return distribution.read(x, layout, axis, index, index_layout)


def _write(x: Tensor, layout: Layout, axis: int, index: Tensor, target: Layout, add: bool) -> Tensor:
    result = x.new_zeros(target.blocks_shape, dtype=wide(x) if add else x.dtype)
    if on_kernels(x):
        from impl.blocksparse.kernels import distribution

        distribution.write(x, layout, axis, index, result, target, add)
    else:
        reached, elements = _links(index, layout, axis, target)
        result.index_put_(elements, x[reached].to(result.dtype), accumulate=add)
    return result.to(x.dtype)
