"""The strides that a tensor has, and those it would have if it were contiguous. Both serve any rank."""

from collections.abc import Sequence

from torch import Tensor


def strides(x: Tensor) -> tuple[int, ...]:
    """The steps, in elements, that address `x` as it lies in memory. Kernels need these."""
    return x.stride()


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The steps of a row-major tensor of this shape. They address no other tensor correctly."""
    steps, step = [], 1
    for size in reversed(shape):
        if size < 0:
            raise ValueError(f"shape {tuple(shape)} has a negative size")
        steps.append(step)
        step *= max(size, 1)
    return tuple(reversed(steps))


def addresses(x: Tensor, steps: Sequence[int]) -> bool:
    """Whether `steps` reach the elements of `x`. The step of a dimension of size 1 is never used."""
    if len(steps) != x.dim():
        return False
    dimensions = zip(x.shape, x.stride(), steps, strict=True)
    return x.numel() == 0 or all(size == 1 or actual == step for size, actual, step in dimensions)
