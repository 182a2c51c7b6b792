"""Softmax of a dense tensor."""

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op, Workload

from ..norms.inputs import Shape, among, wide
from .gated import FEW, ORDINARY, SHAPES


def softmax_oracle(x: Tensor, dim: int = -1, masked: int = 0, dtype: str | None = None) -> Tensor:
    scores = wide(x).where(torch.arange(x.shape[-1], device=x.device) >= masked, -torch.inf)
    weights = (scores - scores.detach().amax(dim, keepdim=True)).exp()
    probabilities = weights / weights.sum(dim, keepdim=True)
    return probabilities if dtype == "float32" else probabilities.to(x.dtype)


def softmax_args(shape: Shape) -> Args:
    return {"x": Floats(shape)}


softmax = Op(
    "activations.softmax",  # `softmax` is the block-sparse op.
    ORDINARY.map(softmax_args),
    softmax_oracle,
    classes={
        **{title: among(softmax_args, shapes) for title, shapes in SHAPES.items()},
        "masked logits": FEW.map(lambda shape: {**softmax_args(shape), "masked": shape[-1] // 2}),
        "a masked tile of logits": among(softmax_args, [(1, 65539)], masked=65536),
        "another dimension": among(softmax_args, [(3, 5), (4, 2, 3)], dim=0),
        "a float32 result of bfloat16 logits": FEW.map(
            lambda shape: {"x": Floats(shape, dtype="bfloat16", extremes=False), "dtype": "float32"}
        ),
    },
    refuses={"a dimension that it lacks": st.just({**softmax_args((3, 5)), "dim": 2})},
    workload=lambda rows, width: softmax_args((rows, width)),
    workloads=[
        Workload("small", {"rows": 16, "width": 256}),
        Workload("large", {"rows": 32768, "width": 4096}, dtype="bfloat16", large=True),
    ],
    deep=Deep(softmax_args((3, 1031)), ["x"]),
)
