"""Norms over the last dimension."""

from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op, Workload

from .inputs import (
    Cases,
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

# With one or two columns the true input gradient is only what eps leaves over after a cancellation.
ORDINARY = st.tuples(st.integers(2, 6), st.sampled_from([4, 8, 32, 128]))
SHAPES: dict[str, list[Shape]] = {
    "width not a power of two": [(1, 3), (2, 5), (3, 12), (4, 100), (2, 769)],
    "one row": [(1, 4), (1, 64), (1, 1024)],
    "3-D to 5-D": [(2, 3, 2, 8), (2, 3, 8), (2, 2, 3, 2, 16)],
    "wide rows": [(3, 1024), (5, 4096), (3, 16384)],
    "wide rows of odd width": [(2, 4099), (2, 12289)],
    "rows wider than 16384": [(2, 32768)],
    "no rows": [(0, 8)],
}
MANY_ROWS = [(2100, 4)]


def rms_norm_oracle(x: Tensor, weight: Tensor | None, eps: float, form: str = "llama") -> Tensor:
    unit = wide(x) / (wide(x).pow(2).mean(-1, keepdim=True) + eps).sqrt()
    if weight is None:
        return unit.to(x.dtype)
    return (unit * (1 + wide(weight)) if form == "gemma" else unit.to(x.dtype) * weight).to(x.dtype)


def fused_add_rms_norm_oracle(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, form: str = "llama"
) -> dict[str, Tensor]:
    total = x + residual
    return {"output": rms_norm_oracle(total, weight, eps, form), "sum": total}


def layer_norm_oracle(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    centred = wide(x) - wide(x).mean(-1, keepdim=True)
    y = centred / (centred.pow(2).mean(-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * wide(weight)
    return (y if bias is None else y + wide(bias)).to(x.dtype)


def rms_args(shape: Shape) -> Args:
    return {"x": Floats(shape), "weight": scales(shape[-1]), "eps": 1e-6}


def fused_args(shape: Shape) -> Args:
    return {**rms_args(shape), "residual": Floats(shape)}


def layer_args(shape: Shape) -> Args:
    return {**rms_args(shape), "bias": shifts(shape[-1]), "eps": 1e-5}


def varied(build: Callable[[Shape], Args], **options: Any) -> Cases:
    return ORDINARY.map(lambda shape: {**build(shape), **options})


def rms_classes(build: Callable[[Shape], Args]) -> dict[str, Cases]:
    gemma = ORDINARY.map(lambda shape: {**build(shape), "weight": scales(shape[-1], 0.0), "form": "gemma"})
    return {"Gemma's form": gemma, "no weight": varied(build, weight=None)}


def row_op(
    name: str,
    oracle: Callable[..., Any],
    build: Callable[[Shape], Args],
    classes: dict[str, Cases],
    moves: tuple[int, int] = (2, 3),
) -> Op:
    ordinary, deep = varied(build), build((3, 1031))
    return Op(
        name,
        ordinary,
        oracle,
        classes={
            **{title: among(build, shapes) for title, shapes in SHAPES.items()},
            "thousands of rows": among(build, MANY_ROWS),
            "thousands of rows in float16": among(build, MANY_ROWS).map(lambda a: in_dtype(a, "float16")),
            "a large eps": varied(build, eps=0.5),
            **classes,
            **near_limits(ordinary),
            **large_parameters(ordinary),
            **mixed_precision(ordinary),
        },
        refuses=wrong_weight(ordinary),
        workload=lambda rows, width: build((rows, width)),
        workloads=[
            Workload("small", {"rows": 16, "width": 256}),
            Workload("large", {"rows": 32768, "width": 4096}, dtype="bfloat16", large=True),
        ],
        least_work=passes(*moves),
        deep=Deep(deep, [name for name in ("x", "residual") if name in deep]),
    )


rms_norm = row_op("rms_norm", rms_norm_oracle, rms_args, rms_classes(rms_args))
fused_add_rms_norm = row_op(
    "fused_add_rms_norm", fused_add_rms_norm_oracle, fused_args, rms_classes(fused_args), moves=(4, 4)
)
layer_norm = row_op(
    "layer_norm",
    layer_norm_oracle,
    layer_args,
    {"no bias": varied(layer_args, bias=None), "not affine": varied(layer_args, weight=None, bias=None)},
)
