"""The shapes, parameters and value ranges that the norms share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Floats

Shape = tuple[int, ...]
Cases = st.SearchStrategy[Args]


def wide(x: Tensor) -> Tensor:
    """Every norm takes its statistics in float32 or better, so plain torch is held to that too."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def scales(size: int, mean: float = 1.0) -> Floats:
    return Floats((size,), mean=mean, std=0.15, extremes=False)


def shifts(size: int) -> Floats:
    return Floats((size,), std=0.3, extremes=False)


def among(build: Callable[..., Args], shapes: Sequence[Shape], **options: Any) -> Cases:
    return st.sampled_from(shapes).map(lambda shape: {**build(shape), **options})


def in_dtype(args: Args, dtype: str, names: Sequence[str] | None = None, **changes: Any) -> Args:
    """These arguments with the named tensors, or all of them, fixed in one dtype."""
    return {
        name: replace(value, dtype=dtype, **changes)
        if isinstance(value, Floats) and (names is None or name in names)
        else value
        for name, value in args.items()
    }


def near_limits(cases: Cases) -> dict[str, Cases]:
    """Inputs at each end of a dtype's range. For float32 and bfloat16, the end is where squares overflow."""

    def scaled(dtype: str, std: float) -> Cases:
        return cases.map(
            lambda args: in_dtype(in_dtype(args, dtype), dtype, ["x", "residual"], std=std, extremes=False)
        )

    return {
        "float16 near its maximum": scaled("float16", 8e3),
        "float16 subnormals": scaled("float16", 2e-5),
        "float32 squares near overflow": scaled("float32", 1e17),
        "float32 squares that underflow": scaled("float32", 1e-25),
        "bfloat16 squares near overflow": scaled("bfloat16", 1e17),
    }


def large_parameters(cases: Cases) -> dict[str, Cases]:
    def large(args: Args) -> Args:
        args = in_dtype(args, "bfloat16", extremes=False)
        return in_dtype(args, "bfloat16", ["weight", "bias"], mean=2e5, std=3e4)

    return {"bfloat16 parameters past float16's range": cases.map(large)}


def mixed_precision(cases: Cases) -> dict[str, Cases]:
    def mixed(args: Args) -> Args:
        return in_dtype(in_dtype(args, "float32"), "float16", ["x", "residual"], extremes=False)

    return {"float16 input with float32 parameters": cases.map(mixed)}


def wrong_weight(cases: Cases) -> dict[str, Cases]:
    return {
        "a weight that is too short": cases.map(
            lambda args: {**args, "weight": scales(args["weight"].shape[0] - 1)}
        )
    }


def passes(forward: int, backward: int = 0) -> Callable[..., tuple[int, int]]:
    """The least work of an op that must move its first tensor this many times in each direction."""

    def least_work(aspect: str, **args: Any) -> tuple[int, int]:
        x = args["x"] if "x" in args else args["z"]
        return (forward if aspect == "forward" else backward) * x.numel() * x.element_size(), 0

    return least_work
