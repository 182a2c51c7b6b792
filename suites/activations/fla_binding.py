"""How fla-core spells the activations."""

from typing import Any

import torch
from torch import Tensor

from harness import Binding, Defaulted, Unsupported, lookup

from ..calling import Call, with_mask

binding = Binding("fla-core", module="fla")


def require_none(options: dict[str, Any]) -> None:
    """For a function whose signature says nothing, such as a bound `apply`."""
    if options:
        raise Unsupported(f"it has no option `{next(iter(options))}`")


@binding.op("activations.swiglu")
def swiglu(
    gate: Tensor, up: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **options: Any
) -> Call:
    require_none(options)
    if weight is None:
        function = lookup("fla.modules.activations.swiglu")
        return lambda: function(gate, up)
    fused = lookup("fla.modules.activations.swiglu_linear")
    return lambda: fused(gate, up, weight, bias)


class Softmax(torch.autograd.Function):
    """The package has the two passes as plain functions, and its ops join them in this way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        probabilities = lookup("fla.ops.utils.softmax_fwd")(x)
        ctx.save_for_backward(probabilities)
        ctx.dtype = x.dtype
        return probabilities

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return lookup("fla.ops.utils.softmax_bwd")(*ctx.saved_tensors, gradient, dtype=ctx.dtype)


@binding.op("activations.softmax")
def softmax(x: Tensor, masked: int = 0, dtype: str = "float32", **options: Any) -> Call:
    require_none(options)
    x = with_mask(x, masked)
    return lambda: Defaulted(Softmax.apply(x), {"dtype": dtype})
