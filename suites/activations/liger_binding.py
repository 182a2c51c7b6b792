"""How liger-kernel spells the activations: the autograd functions, which its MLPs and its users call."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from harness import Binding, lookup

from ..calling import Call, side_by_side, with_mask, with_options

binding = Binding("liger-kernel", module="liger_kernel")
swiglu_binding = Binding("liger-kernel", module="liger_kernel")
"""Apart from the others, since a form applies to every op of its binding."""

KERNEL = {"packed": False}


@swiglu_binding.form("gate and up in one tensor", cpu_only=False)
def packed() -> AbstractContextManager[Any]:
    return patch.dict(KERNEL, packed=True)


@swiglu_binding.op("activations.swiglu")
def swiglu(gate: Tensor, up: Tensor, **options: Any) -> Call:
    if KERNEL["packed"] and gate.shape == up.shape:
        function = lookup("liger_kernel.ops.swiglu.LigerFusedGateUpSiLUMulFunction")
        return with_options(function, side_by_side(gate, up), **options)
    return with_options(lookup("liger_kernel.ops.swiglu.LigerSiLUMulFunction"), gate, up, **options)


@binding.op("activations.geglu")
def geglu(gate: Tensor, up: Tensor, **options: Any) -> Call:
    return with_options(lookup("liger_kernel.ops.geglu.LigerGELUMulFunction"), gate, up, **options)


@binding.op("activations.softmax")
def softmax(x: Tensor, masked: int = 0, **options: Any) -> Call:
    function = lookup("liger_kernel.ops.softmax.LigerSoftmaxFunction")
    return with_options(function, with_mask(x, masked), **options)
