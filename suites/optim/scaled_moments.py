"""`adamw_fp16_stats`: one step of AdamW whose moments are float16, times a scale for each tensor.

It is one step from a given state, and returns the next state. Over several steps, a moment that is rounded
the other way would move the parameter by far more than float32's rounding.
"""

from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Floats, Op

from .oracles import Options, adam_rule
from .programs import SHAPE, Shape

_FLOAT16_MAX = 65504.0
_FLOAT16_LEAST = 2.0**-24
_LEAST_SCALE = 1e-8


def scaled_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    scales: tuple[float, float],
    count: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> list[dict[str, Tensor]]:
    options = Options(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
    results = []
    for param, grad, first, second in zip(params, grads, firsts, seconds, strict=True):
        wide = torch.promote_types(param.dtype, torch.float32)
        moments = {"m": first.to(wide) * scales[0], "v": second.to(wide) * scales[1]}
        updated = adam_rule(param.to(wide), grad.to(wide), moments, count + 1, options)
        m, v = moments["m"], moments["v"]
        new_scales = _LEAST_SCALE + torch.stack([m.abs().max(), v.max()]) / _FLOAT16_MAX
        v = torch.where(v > 0, (v / new_scales[1]).clamp(min=_FLOAT16_LEAST), v)
        results.append(
            {
                "param": updated.to(param.dtype),
                "first": (m / new_scales[0]).to(first.dtype),
                "second": v.to(second.dtype),
                "scales": new_scales,
            }
        )
    return results


def state(shapes: Sequence[Shape], count: int) -> Args:
    def moments(positive: bool) -> list[Floats]:
        return [
            Floats(shape, grad=False, std=8e3, positive=positive, extremes=False, dtype="float16")
            for shape in shapes
        ]

    return {
        "params": [Floats(shape, grad=False, std=0.5, extremes=False) for shape in shapes],
        "grads": [Floats(shape, grad=False) for shape in shapes],
        "firsts": moments(positive=False),
        "seconds": moments(positive=True),
        "scales": (4e-5, 1e-4),
        "count": count,
        "lr": 0.1,
        "betas": (0.9, 0.95),
        "eps": 1e-8,
        "weight_decay": 0.1,
    }


COUNT = st.integers(1, 9)
adamw_fp16_stats = Op(
    "adamw_fp16_stats",
    st.builds(state, st.lists(SHAPE, min_size=1, max_size=3), COUNT),
    scaled_step,
    classes={"thousands of elements": st.builds(state, st.just([(65, 67), (5,), (2049,)]), COUNT)},
    overwrites=["params"],
)
