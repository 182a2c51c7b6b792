"""How fla-core spells the losses."""

from typing import Any

import torch
from torch import Tensor

from harness import Binding, Defaulted, Unsupported, lookup

from ..calling import Call, renamed, with_mask, with_options
from .arguments import named, require_a_frozen_teacher, require_rows_of_indices

binding = Binding("fla-core", module="fla")

NAMES = {
    "softcap": "logit_softcapping",
    "in_place": "inplace_backward",
    "chunking": "num_chunks",
    "float32_sums": "accumulate_grad_in_fp32",
    "l2_penalty": "l2_penalty_factor",
}


@binding.op("losses.cross_entropy")
def cross_entropy(
    logits: Tensor, target: Tensor, masked: int = 0, functional: bool = False, **options: Any
) -> Call:
    """Its function has no reductions, and the module calls it, so the module stands for both."""
    require_rows_of_indices(logits, target)
    options.pop("loss_dtype", None)  # Its loss is always float32.
    layer = with_options(lookup("fla.modules.FusedCrossEntropyLoss"), **renamed(options, **NAMES))()
    logits = with_mask(logits, masked)
    return lambda: Defaulted(named(layer(logits, target), options), {"loss_dtype": "float32"})


@binding.op("losses.linear_cross_entropy")
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    functional: bool = False,
    **options: Any,
) -> Call:
    """The module calls the function, after it has checked the reduction."""
    if "l2_penalty" in options:
        options["use_l2warp"] = True
    layer = with_options(lookup("fla.modules.FusedLinearCrossEntropyLoss"), **renamed(options, **NAMES))()
    return lambda: {"loss": layer(x, target, weight, bias)}


@binding.op("losses.kl_div")
def kl_div(
    x: Tensor,
    target: Tensor,
    from_logits: bool = False,
    head: Tensor | None = None,
    target_head: Tensor | None = None,
    log_target: bool = False,
    functional: bool = False,
    **options: Any,
) -> Call:
    require_a_frozen_teacher(target)
    if not from_logits:
        raise Unsupported("it takes hidden states, and normalises their logits itself")
    if head is None:  # Logits are the hidden states of a head that changes nothing.
        head = target_head = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    layer = with_options(lookup("fla.modules.FusedKLDivLoss"), **renamed(options, **NAMES))()
    return lambda: layer(x, target, head, target_head)
