"""How liger-kernel spells the losses. Each has a module, a function and, under both, an autograd function."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor

from harness import Binding, Unsupported, lookup

from ..calling import Call, renamed, torch_dtype, with_mask, with_options
from ..liger_layers import liger_layer
from .arguments import distributions, named, require_a_frozen_teacher, require_rows_of_indices

binding = Binding("liger-kernel", module="liger_kernel", imports=["liger_kernel.ops"])

NAMES = {
    "cross_entropy": ("LigerCrossEntropyFunction", "LigerCrossEntropyLoss"),
    "fused_linear_cross_entropy": (
        "LigerFusedLinearCrossEntropyFunction",
        "LigerFusedLinearCrossEntropyLoss",
    ),
    "kl_div": ("LigerKLDivLossFunction", "LigerKLDIVLoss"),
    "fused_linear_kl_div": ("LigerFusedLinearKLDivFunction", "LigerFusedLinearKLDivLoss"),
    "jsd": ("LigerJSDFunction", "LigerJSD"),
    "fused_linear_jsd": ("LigerFusedLinearJSDFunction", "LigerFusedLinearJSD"),
}
"""By file: the autograd function and the module."""


def loss(file: str, tensors: list[Tensor | None], functional: bool = False, **options: Any) -> Call:
    """Through the function or the module, which check their options. Some options are only further down."""
    autograd_function, module = NAMES[file]
    direct = with_options(lookup(f"liger_kernel.ops.{file}.{autograd_function}"), *tensors, **options)
    if functional:
        with contextlib.suppress(Unsupported):
            function = liger_layer("functional", f"liger_{file}")
            if inspect.isfunction(function):  # In early releases it is another name for `apply`.
                return with_options(function, *tensors, **options)
    try:
        layer = with_options(liger_layer(file, module), **options)()
    except Unsupported:
        return direct
    if file == "fused_linear_cross_entropy":
        tensors = [tensors[1], tensors[0], *tensors[2:]]  # The module takes the weight first.
    return lambda: layer(*tensors)


def summing(options: dict[str, Any]) -> dict[str, Any]:
    """Sums are in the parameters' dtype unless another is named."""
    in_float32 = options.pop("float32_sums", False)
    return {**options, "accum_dtype": torch.float32} if in_float32 else options


@binding.op("losses.cross_entropy")
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None = None,
    masked: int = 0,
    loss_dtype: str | None = None,
    **options: Any,
) -> Call:
    require_rows_of_indices(logits, target)
    options |= {"weight": class_weight, "loss_dtype": torch_dtype(loss_dtype)}
    run = loss("cross_entropy", [with_mask(logits, masked), target], **options)
    return lambda: named(run(), options)


@binding.op("losses.linear_cross_entropy")
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Call:
    options = renamed(summing(options), class_weight="ce_weight", chunking="chunk_mem_const")
    run = loss("fused_linear_cross_entropy", [x.flatten(0, -2), weight, target.flatten(), bias], **options)
    return lambda: named(run(), options, target.shape)


@binding.op("losses.kl_div")
def kl_div(
    x: Tensor,
    target: Tensor,
    from_logits: bool = False,
    head: Tensor | None = None,
    target_head: Tensor | None = None,
    labels: Tensor | None = None,
    **options: Any,
) -> Call:
    require_a_frozen_teacher(target)
    if x.dim() != 2:
        raise Unsupported("it takes matrices")
    if head is None or target_head is None:
        pair = distributions(x, target, from_logits, options.get("log_target", False))
        return loss("kl_div", list(pair), **options)
    # The fused kernel takes the teacher's probabilities, and applies the temperature only to the student.
    teacher = (target @ target_head.mT / options.get("temperature", 1.0)).softmax(-1)
    return loss("fused_linear_kl_div", [x, head, teacher, labels], **summing(options))


@binding.op("losses.jsd")
def jsd(
    x: Tensor,
    target: Tensor,
    from_logits: bool = False,
    head: Tensor | None = None,
    target_head: Tensor | None = None,
    labels: Tensor | None = None,
    **options: Any,
) -> Call:
    require_a_frozen_teacher(target)
    if head is None:
        return loss("jsd", [*distributions(x, target, from_logits, log_target=True), labels], **options)
    options = renamed(summing(options), beta="jsd_beta")
    return loss("fused_linear_jsd", [x, head, target, target_head, labels], **options)
