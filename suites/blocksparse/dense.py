"""The conversions that let every oracle be written on dense tensors."""

from torch import Tensor


def unpack(x: Tensor, layout: Tensor, block: int, fill: float = 0.0) -> Tensor:
    """The dense tensor that has the blocks `x` where `layout` is set, and `fill` elsewhere."""
    batches, rows, columns = layout.shape
    tiles = x.new_full((batches, rows, columns, block, block), fill)
    tiles[layout.bool()] = x
    return tiles.transpose(2, 3).reshape(batches, rows * block, columns * block)


def pack(x: Tensor, layout: Tensor, block: int) -> Tensor:
    """The blocks of the dense tensor `x` where `layout` is set."""
    batches, rows, columns = layout.shape
    return x.reshape(batches, rows, block, columns, block).transpose(2, 3)[layout.bool()]


def lone_elements(x: Tensor) -> Tensor:
    """The blocks `x` with zeros everywhere but in one corner: each of the four in turn, from the top left."""
    result = x.new_zeros(x.shape)
    for turn, (row, column) in enumerate([(0, 0), (-1, 0), (0, -1), (-1, -1)]):
        result[turn::4, row, column] = x[turn::4, row, column]
    return result
