"""How `impl` spells the activations."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from harness import Binding, lookup

from ..calling import Call, torch_dtype, with_mask, with_options

binding = Binding("impl", module="impl")


@binding.op("activations.swiglu")
def swiglu(
    gate: Tensor,
    up: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    in_place: bool = False,
    **options: Any,
) -> Call:
    run = with_options(lookup("impl.activations.swiglu"), gate, up, **options)
    return run if weight is None else lambda: F.linear(run(), weight, bias)


@binding.op("activations.geglu")
def geglu(gate: Tensor, up: Tensor, **options: Any) -> Call:
    return with_options(lookup("impl.activations.geglu"), gate, up, **options)


@binding.op("activations.softmax")
def softmax(x: Tensor, masked: int = 0, dtype: str | None = None, **options: Any) -> Call:
    function = lookup("impl.activations.softmax")
    return with_options(function, with_mask(x, masked), dtype=torch_dtype(dtype), **options)
