"""How torch spells the activations. It has no gated unit of these kinds, so its users multiply."""

from typing import Any

from torch import Tensor

from harness import Binding, lookup

from ..calling import Call, torch_dtype, with_mask, with_options

binding = Binding("torch", module="torch", on_host=True)


@binding.op("activations.swiglu")
def swiglu(gate: Tensor, up: Tensor, **options: Any) -> Call:
    silu = with_options(lookup("torch.nn.functional.silu"), gate, **options)
    return lambda: silu() * up


@binding.op("activations.geglu")
def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Call:
    gelu = lookup("torch.nn.functional.gelu")
    return lambda: gelu(gate, approximate=approximate) * up


@binding.op("activations.softmax")
def softmax(x: Tensor, dim: int = -1, masked: int = 0, dtype: str | None = None) -> Call:
    function = lookup("torch.nn.functional.softmax")
    return with_options(function, with_mask(x, masked), dim, dtype=torch_dtype(dtype))
