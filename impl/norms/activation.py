"""The activations that can be undone from their output, and their torch path."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

DEFAULT_PARAMS = {"leaky_relu": 0.01, "elu": 1.0, "identity": 1.0}


@dataclass(frozen=True)
class Activation:
    name: str
    param: float
    """Leaky ReLU's slope or ELU's alpha."""

    def __post_init__(self) -> None:
        if self.name not in DEFAULT_PARAMS:
            raise ValueError(
                f"activation={self.name!r}: the backward pass inverts the activation, "
                f"so it must be one of {', '.join(DEFAULT_PARAMS)}"
            )
        if self.name != "identity" and not 0 < self.param < math.inf:
            raise ValueError(
                f"{self.name} with parameter {self.param!r} cannot be inverted; give a positive one, "
                f"such as {DEFAULT_PARAMS[self.name]}"
            )

    @classmethod
    def named(cls, name: str, param: float | None = None) -> "Activation":
        return cls(name, DEFAULT_PARAMS.get(name, 1.0) if param is None else float(param))


IDENTITY = Activation.named("identity")


def saturation(dtype: torch.dtype) -> float:
    """The value of this dtype that lies next above -1. ELU's output is clamped to it before the log."""
    return torch.finfo(dtype).eps / 2 - 1


def apply_(u: Tensor, activation: Activation) -> Tensor:
    if activation.name == "leaky_relu":
        return torch.nn.functional.leaky_relu_(u, activation.param)
    if activation.name == "elu":
        return torch.nn.functional.elu_(u, activation.param)
    return u


def undo(z: Tensor, dz: Tensor, activation: Activation, stored_as: torch.dtype) -> tuple[Tensor, Tensor]:
    """The activation's input and that input's gradient, from its output and the output's gradient."""
    if activation.name == "identity":
        return z, dz
    u, negative = z / activation.param, z < 0
    if activation.name == "leaky_relu":
        return torch.where(negative, u, z), torch.where(negative, dz * activation.param, dz)
    slope = (z + activation.param).clamp_(min=0)
    u = u.clamp_(min=saturation(stored_as)).log1p_()
    return torch.where(negative, u, z), torch.where(negative, dz * slope, dz)
