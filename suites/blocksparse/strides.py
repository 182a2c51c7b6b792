"""The helper that tells a kernel how to address a tensor."""

from collections.abc import Sequence

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Floats, Op, Workload


def stride_oracle(x: Tensor) -> tuple[int, ...]:
    return x.stride()


def addressing(result: Sequence[int] | int, x: Tensor) -> tuple[int, ...]:
    """The stride of a dimension of size 1 is only ever multiplied by 0, so any value is right."""
    strides = [result] if isinstance(result, int) else result
    if len(strides) != x.dim():
        return tuple(strides)
    return tuple(step if size > 1 else 0 for size, step in zip(x.shape, strides, strict=True))


def stride_args(shape: Sequence[int]) -> Args:
    return {"x": Floats(shape, grad=False, extremes=False)}


def shapes(*ranks: int, sides: Sequence[int] = (2, 3, 5, 4)) -> st.SearchStrategy[Args]:
    return st.lists(st.sampled_from(sides), min_size=min(ranks), max_size=max(ranks)).map(stride_args)


stride = Op(
    "stride",
    shapes(2, 3),
    stride_oracle,
    classes={
        "size-1 dimensions": shapes(2, 3, sides=(1, 3)),
        **{f"rank {rank}": shapes(rank) for rank in (0, 1, 4, 5)},
    },
    exact=["forward"],
    dtypes=["float32"],
    observe=addressing,
    workload=stride_args,
    workloads=[Workload("small", {"shape": [8, 32, 32]})],
)
