"""How torch spells the losses. Its modules only pass their options on to these functions."""

from typing import Any

import torch
from torch import Tensor

from harness import Binding, Unsupported, lookup

from ..calling import Call, renamed, with_mask, with_options
from .arguments import distributions, named

binding = Binding("torch", module="torch", on_host=True)


def require_its_dtypes(x: Tensor, target: Tensor, class_weight: Tensor | None) -> None:
    if target.dtype == torch.int32 or (class_weight is not None and class_weight.dtype != x.dtype):
        raise Unsupported("it takes int64 targets, and class weights in the dtype of the input")


@binding.op("losses.cross_entropy")
def cross_entropy(
    logits: Tensor, target: Tensor, masked: int = 0, functional: bool = False, **options: Any
) -> Call:
    require_its_dtypes(logits, target, options.get("class_weight"))
    function = lookup("torch.nn.functional.cross_entropy")
    run = with_options(function, with_mask(logits, masked), target, **renamed(options, class_weight="weight"))
    return lambda: {"loss": run()}


@binding.op("losses.linear_cross_entropy")
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    chunking: int | None = None,
    float32_sums: bool | None = None,
    functional: bool = False,
    **options: Any,
) -> Call:
    require_its_dtypes(x, target, options.get("class_weight"))
    function = lookup("torch.nn.functional.linear_cross_entropy")
    if functional or chunking or float32_sums is not None:  # Without these options it takes no chunks.
        policy = {None: "auto", True: "accurate", False: "compact"}[float32_sums]
        options["options"] = lookup("torch.nn.LinearCrossEntropyOptions")(
            batch_chunk_size=chunking, chunking_method=None if chunking else "auto", acc_policy=policy
        )
    options = renamed(options, class_weight="weight", bias="linear_bias")
    run = with_options(function, x.flatten(0, -2), weight, target.flatten(), **options)
    return lambda: named(run(), options, target.shape)


@binding.op("losses.kl_div")
def kl_div(
    x: Tensor, target: Tensor, from_logits: bool = False, functional: bool = False, **options: Any
) -> Call:
    pair = distributions(x, target, from_logits, options.get("log_target", False))
    return with_options(lookup("torch.nn.functional.kl_div"), *pair, **options)
