"""Between dense tensors and blocks, and between block sizes."""

from torch import Tensor
from torch.nn.functional import pad

from impl.blocksparse.builders import build_sparsity_layout_adaption, covering_shape
from impl.blocksparse.layout import Layout, check_blocks, check_layout, check_tensor
from impl.blocksparse.paths import linear, on_kernels


def to_sparse(x: Tensor, layout: Layout) -> Tensor:
    """The blocks of the dense tensor `x` that `layout` has."""
    check_layout("x", layout)
    check_tensor("x", x, layout.dense_shape, layout)
    return linear(x, lambda x: _pack(x, layout), lambda gradient: _unpack(gradient, layout, 0.0))


def to_dense(x: Tensor, layout: Layout, fill: float = 0.0) -> Tensor:
    """The dense tensor with `fill` in place of the absent blocks."""
    check_blocks("x", x, layout)
    return linear(x, lambda x: _unpack(x, layout, fill), lambda gradient: _pack(gradient, layout))


def adapt_layout(x: Tensor, layout: Layout, target: Layout | int) -> tuple[Tensor, Layout]:
    """The same dense tensor in another layout, with zeros where the new blocks overhang it.

    Given only a block size, the new layout has the blocks that hold anything but zeros.
    """
    check_blocks("x", x, layout)
    result = target if isinstance(target, Layout) else build_sparsity_layout_adaption(x, layout, target)
    shape = covering_shape(layout, result.block)
    if (result.shape, result.device) != (shape, layout.device):
        raise ValueError(f"target is {result} on {result.device}, but needs the shape {shape} on {x.device}")
    return linear(x, lambda x: _reblock(x, layout, result), lambda g: _reblock(g, result, layout)), result


def _tiles(dense: Tensor, layout: Layout) -> Tensor:
    _, rows, columns = layout.shape
    return dense.unflatten(2, (columns, layout.block)).unflatten(1, (rows, layout.block)).transpose(2, 3)


def _pack(x: Tensor, layout: Layout) -> Tensor:
    if not on_kernels(x):
        return _tiles(x, layout)[layout.coordinates.unbind(1)].contiguous()
    from impl.blocksparse.kernels import conversion

    return conversion.pack(x, layout)


def _unpack(x: Tensor, layout: Layout, fill: float) -> Tensor:
    if not on_kernels(x):
        dense = x.new_full(layout.dense_shape, fill)
        _tiles(dense, layout)[layout.coordinates.unbind(1)] = x
        return dense
    from impl.blocksparse.kernels import conversion

    return conversion.unpack(x, layout, fill)


def _reblock(x: Tensor, layout: Layout, target: Layout) -> Tensor:
    if not on_kernels(x):
        _, height, width = (
            new - old for new, old in zip(target.dense_shape, layout.dense_shape, strict=True)
        )
        return _pack(pad(_unpack(x, layout, 0.0), (0, width, 0, height)), target)
    from impl.blocksparse.kernels import conversion

    return conversion.reblock(x, layout, target)
