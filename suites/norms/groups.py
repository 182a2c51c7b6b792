"""GroupNorm."""

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op, Workload

from .inputs import (
    Shape,
    among,
    in_dtype,
    large_parameters,
    mixed_precision,
    near_limits,
    passes,
    scales,
    shifts,
    wide,
    wrong_weight,
)


def group_norm_oracle(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    grouped = wide(x).unflatten(1, (groups, -1))
    inner = tuple(range(2, grouped.dim()))
    centred = grouped - grouped.mean(inner, keepdim=True)
    y = (centred / (centred.pow(2).mean(inner, keepdim=True) + eps).sqrt()).flatten(1, 2).movedim(1, -1)
    y = y if weight is None else y * wide(weight)
    return (y if bias is None else y + wide(bias)).movedim(-1, 1).to(x.dtype)


def group_args(shape: Shape, groups: int = 2) -> Args:
    weight, bias = scales(shape[1]), shifts(shape[1])
    return {"x": Floats(shape), "groups": groups, "weight": weight, "bias": bias, "eps": 1e-5}


ORDINARY = st.tuples(st.integers(2, 3), st.sampled_from([4, 8]), st.just(2), st.sampled_from([2, 4, 8]))
CASES = ORDINARY.map(group_args)

group_norm = Op(
    "group_norm",
    CASES,
    group_norm_oracle,
    classes={
        "sizes not powers of two": among(group_args, [(1, 6, 3), (2, 6, 15), (3, 10, 49)]),
        "one sample": among(group_args, [(1, 4, 4), (1, 8, 16)]),
        "one group": ORDINARY.map(lambda shape: group_args(shape, 1)),
        "one channel a group": ORDINARY.map(lambda shape: group_args(shape, shape[1])),
        "one value a channel": among(group_args, [(2, 8, 1), (3, 16, 1)]),
        "2-D": among(group_args, [(2, 8), (3, 32)]),
        "3-D": among(group_args, [(2, 4, 8), (3, 8, 32)]),
        "5-D": among(group_args, [(2, 4, 2, 2, 4)]),
        "large groups": among(group_args, [(1, 4, 4096), (1, 4, 66000)]),
        "hundreds of samples in float16": st.just(in_dtype(group_args((130, 2, 4), 1), "float16")),
        "no samples": among(group_args, [(0, 4, 2, 2)]),
        "not affine": CASES.map(lambda args: {**args, "weight": None, "bias": None}),
        "a large eps": CASES.map(lambda args: {**args, "eps": 0.5}),
        **near_limits(CASES),
        **large_parameters(CASES),
        **mixed_precision(CASES),
    },
    refuses={
        **wrong_weight(CASES),
        "groups that do not divide the channels": ORDINARY.map(lambda shape: group_args(shape, 3)),
    },
    workload=lambda batch, channels, side, groups: group_args((batch, channels, side, side), groups),
    workloads=[
        Workload("small", {"batch": 2, "channels": 8, "side": 8, "groups": 2}),
        Workload(
            "large", {"batch": 32, "channels": 512, "side": 64, "groups": 32}, dtype="bfloat16", large=True
        ),
    ],
    # A group may fit on the chip, in which case its statistics cost no pass of their own.
    least_work=passes(2, 3),
    deep=Deep(group_args((3, 9, 1023), 3), ["x"]),
)
