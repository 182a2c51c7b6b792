"""The eight functions that In-Place ABN is made of. They are not differentiable.

Per channel, g = |weight| + eps, y = (z - bias) / g, and m is the number of samples.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness import Args, Deep, Floats, Op

from .abn import ORDINARY, SHAPES, WORKLOADS, activate
from .inputs import Cases, Shape, among, near_limits, passes, scales, shifts, wide


def table(x: Tensor) -> Tensor:
    """Samples by channels."""
    return wide(x).movedim(1, -1).flatten(0, -2)


def untable(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(like.movedim(1, -1).shape).movedim(-1, 1).to(like.dtype)


def mean_var_oracle(x: Tensor) -> dict[str, Tensor]:
    mean = table(x).mean(0)
    return {"mean": mean, "var": (table(x) - mean).pow(2).mean(0)}


def forward_oracle(x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return untable((table(x) - mean) * (wide(weight).abs() + eps) / (wide(var) + eps).sqrt() + bias, x)


def edz_eydz_oracle(z: Tensor, dz: Tensor, weight: Tensor, bias: Tensor, eps: float) -> dict[str, Tensor]:
    y = (table(z) - bias) / (wide(weight).abs() + eps)
    return {"edz": table(dz).sum(0), "eydz": (y * table(dz)).sum(0)}


def backward_oracle(
    z: Tensor, dz: Tensor, var: Tensor, weight: Tensor, bias: Tensor, edz: Tensor, eydz: Tensor, eps: float
) -> Tensor:
    g, m = wide(weight).abs() + eps, len(table(z))
    y = (table(z) - bias) / g
    return untable((table(dz) - wide(edz) / m - y * eydz / m) * g / (wide(var) + eps).sqrt(), z)


def leaky_relu_forward_oracle(z: Tensor, slope: float) -> Tensor:
    return activate(z, "leaky_relu", slope)


def leaky_relu_backward_oracle(z: Tensor, dz: Tensor, slope: float) -> dict[str, Tensor]:
    return {"z": torch.where(z < 0, z / slope, z), "dz": torch.where(z < 0, dz * slope, dz)}


def elu_forward_oracle(z: Tensor) -> Tensor:
    return activate(z, "elu", 1.0)


def elu_backward_oracle(z: Tensor, dz: Tensor) -> dict[str, Tensor]:
    """ELU never gives less than -1, and -1 itself has no inverse: there the result is unspecified."""
    z = z.where(z > -1, torch.nan)
    return {"z": torch.where(z >= 0, z, z.log1p()), "dz": torch.where(z >= 0, dz, dz * (z + 1))}


def step(
    name: str,
    oracle: Callable[..., Any],
    arguments: str,
    moves: int,
    *,
    overwrites: Sequence[str] = (),
    stacks: bool = True,
    spread: float = 1.0,
) -> Op:
    """`arguments` names the oracle's parameters."""

    def build(shape: Shape) -> Args:
        whole = Floats(shape, grad=False)
        scale, shift = (replace(vector, grad=False) for vector in (scales(shape[1]), shifts(shape[1])))
        known = {
            "x": whole,
            "z": replace(whole, std=spread),
            "dz": whole,
            "var": replace(scale, positive=True),
            "weight": replace(scale, mean=0.0, std=2.0),
            "eps": 1e-3,
            "slope": 0.01,
        }
        return {name: known.get(name, shift) for name in arguments.split()}

    cases: Cases = ORDINARY.map(build)
    deep = build((3, 5, 7, 9))
    limits = near_limits(cases) if "x" in deep else {}
    invalid = {"slope 0": cases.map(lambda args: {**args, "slope": 0.0})} if "slope" in deep else {}
    return Op(
        f"abn_{name}",
        cases,
        oracle,
        classes={**{title: among(build, shapes) for title, shapes in SHAPES.items()}, **limits},
        refuses=invalid,
        overwrites=overwrites,
        workload=lambda batch, channels, side: build((batch, channels, side, side)),
        workloads=WORKLOADS,
        least_work=passes(moves),
        deep=Deep(deep, [name for name in ("x", "z", "dz") if name in deep]) if stacks else None,
    )


mean_var = step("mean_var", mean_var_oracle, "x", 1, stacks=False)
forward = step("forward", forward_oracle, "x mean var weight bias eps", 2, overwrites=["x"])
edz_eydz = step("edz_eydz", edz_eydz_oracle, "z dz weight bias eps", 2, stacks=False)
backward = step("backward", backward_oracle, "z dz var weight bias edz eydz eps", 3, stacks=False)
leaky_relu_forward = step("leaky_relu_forward", leaky_relu_forward_oracle, "z slope", 2, overwrites=["z"])
leaky_relu_backward = step(
    "leaky_relu_backward", leaky_relu_backward_oracle, "z dz slope", 4, overwrites=["z", "dz"]
)
elu_forward = step("elu_forward", elu_forward_oracle, "z", 2, overwrites=["z"])
elu_backward = step("elu_backward", elu_backward_oracle, "z dz", 4, overwrites=["z", "dz"], spread=0.3)
