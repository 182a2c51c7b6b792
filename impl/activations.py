"""Gated activations and softmax, in plain torch. Each computes in float32 or wider, and rounds once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from impl.precision import at_least_float32


def swiglu(gate: Tensor, up: Tensor, *, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """silu(gate_multiplier * gate) * up * down_multiplier."""
    _check_shapes(gate, up)
    return (F.silu(at_least_float32(gate) * gate_multiplier) * up * down_multiplier).to(gate.dtype)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up. With `approximate="none"` GELU is the exact one."""
    _check_shapes(gate, up)
    return (F.gelu(at_least_float32(gate), approximate=approximate) * up).to(gate.dtype)


def softmax(x: Tensor, *, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """The backward pass uses the unrounded probabilities, so a peaked row keeps its gradient."""
    return at_least_float32(x).softmax(dim).to(dtype or x.dtype)


def _check_shapes(gate: Tensor, up: Tensor) -> None:
    if gate.shape != up.shape:
        raise ValueError(f"gate is {list(gate.shape)} and up is {list(up.shape)}; give two of one shape")
