"""How liger-kernel spells the norms: the autograd functions under its modules, with their defaults.

The modules themselves cannot be imported without `transformers`, which many releases do not declare.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from harness import Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("liger-kernel", module="liger_kernel")
rms_binding = Binding("liger-kernel", module="liger_kernel")
"""Apart from the others, since a form applies to every op of its binding."""

BACKWARD = {"in_place": True}


@rms_binding.form("in_place=False", cpu_only=False)
def keeping_the_gradient() -> AbstractContextManager[Any]:
    return patch.dict(BACKWARD, in_place=False)


def form_options(function: Any, form: str) -> tuple[Any, ...]:
    if form == "llama":
        return ()
    if "casting_mode" not in inspect.signature(function.forward).parameters:
        raise Unsupported("it has only Llama's form")
    return 1.0, "gemma"


def ones_unless(weight: Tensor | None, x: Tensor, dim: int) -> Tensor:
    """A fresh module holds ones for a weight and, when it is told to have no bias, zeros for that."""
    return x.new_ones(x.shape[dim]) if weight is None else weight


def zeros_unless(bias: Tensor | None, x: Tensor, dim: int) -> Tensor:
    return x.new_zeros(x.shape[dim]) if bias is None else bias


@rms_binding.op("rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, form: str = "llama") -> Call:
    function = lookup("liger_kernel.ops.rms_norm.LigerRMSNormFunction")
    options = form_options(function, form)
    launcher = inspect.getmodule(function)
    if weight is None and "elementwise_affine" not in inspect.getsource(launcher or function):
        raise Unsupported("it needs a weight")
    if not BACKWARD["in_place"]:
        if "in_place" not in inspect.signature(function.forward).parameters:
            raise Unsupported("it has no option `in_place`")
        options = (*(options or (0.0, "llama")), False)
    return lambda: function.apply(x, weight, eps, *options)


@binding.op("fused_add_rms_norm")
def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, form: str = "llama"
) -> Call:
    function = lookup("liger_kernel.ops.fused_add_rms_norm.LigerFusedAddRMSNormFunction")
    arguments = (x, residual, ones_unless(weight, x, -1), eps, *form_options(function, form))
    return lambda: dict(zip(("output", "sum"), function.apply(*arguments), strict=True))


@binding.op("layer_norm")
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Call:
    function = lookup("liger_kernel.ops.layer_norm.LigerLayerNormFunction")
    weight, bias = ones_unless(weight, x, -1), zeros_unless(bias, x, -1)
    return lambda: function.apply(x, weight, bias, eps)


@binding.op("group_norm")
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Call:
    function = lookup("liger_kernel.ops.group_norm.LigerGroupNormFunction")
    # The module makes these checks, so its users never reach the function with such arguments.
    if x.dim() < 3:
        raise Unsupported("its module needs 3 or more dimensions")
    if x.shape[1] % groups or (weight is not None and len(weight) != x.shape[1]):
        raise Unsupported("its module refuses these arguments before the function sees them")
    weight, bias = ones_unless(weight, x, 1), zeros_unless(bias, x, 1)
    return lambda: function.apply(x, weight, bias, x.shape[1], groups, eps)
