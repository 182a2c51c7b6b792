"""How `impl` spells the losses."""

from typing import Any

from torch import Tensor

from harness import Binding, lookup

from ..calling import Call, torch_dtype, with_mask
from .arguments import distributions, named

binding = Binding("impl", module="impl")

HOW = ("functional", "in_place", "chunking", "float32_sums", "filter_gradients")
"""Options that choose between ways to one result. `impl` has one way."""


def call(name: str, *tensors: Tensor, **options: Any) -> Call:
    function = lookup(f"impl.losses.{name}")
    options = {option: value for option, value in options.items() if option not in HOW}
    return lambda: function(*tensors, **options)


@binding.op("losses.cross_entropy")
def cross_entropy(
    logits: Tensor, target: Tensor, masked: int = 0, loss_dtype: str | None = None, **options: Any
) -> Call:
    options["loss_dtype"] = torch_dtype(loss_dtype)
    run = call("cross_entropy", with_mask(logits, masked), target, **options)
    return lambda: named(run(), options)


@binding.op("losses.linear_cross_entropy")
def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Call:
    run = call("linear_cross_entropy", x, weight, target, **options)
    return lambda: named(run(), options)


def divergence(
    name: str,
    x: Tensor,
    target: Tensor,
    from_logits: bool = False,
    head: Tensor | None = None,
    target_head: Tensor | None = None,
    temperature: float = 1.0,
    **options: Any,
) -> Call:
    if head is not None and target_head is not None:
        x = x @ head.mT / temperature
        target = target @ target_head.mT / temperature
    pair = distributions(x, target, from_logits, name == "jsd" or options.get("log_target", False))
    return call(name, *pair, **options)


@binding.op("losses.kl_div")
def kl_div(**args: Any) -> Call:
    return divergence("kl_div", **args)


@binding.op("losses.jsd")
def jsd(**args: Any) -> Call:
    return divergence("jsd", **args)
