"""How fla-core spells the row norms: the functions under its modules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("fla-core", module="fla")


def norm(name: str, form: str = "llama") -> Any:
    if form != "llama":
        raise Unsupported("it has only Llama's form")
    return lookup(f"fla.modules.norm.layernorm.{name}", f"fla.modules.layernorm.{name}")


@binding.op("rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, form: str = "llama") -> Call:
    function = norm("rms_norm", form)
    return lambda: function(x, weight, None, eps=eps)


@binding.op("fused_add_rms_norm")
def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, form: str = "llama"
) -> Call:
    function = norm("rms_norm", form)
    options = {"residual": residual, "eps": eps, "prenorm": True}
    return lambda: dict(zip(("output", "sum"), function(x, weight, None, **options), strict=True))


@binding.op("layer_norm")
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Call:
    function = norm("layer_norm")
    return lambda: function(x, weight, bias, eps=eps)
