"""How liger-kernel spells RoPE: a kernel for transformers' layout, one for strided heads, and Llama 4's."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from harness import Binding, Unsupported, lookup

from ..calling import Call, side_by_side, with_options
from ..liger_layers import liger_layer
from .arguments import viewed, viewing

binding = Binding("liger-kernel", module="liger_kernel")

KERNEL = {"strided": False}


@binding.form("strided kernel", cpu_only=False)
def strided() -> AbstractContextManager[Any]:
    return patch.dict(KERNEL, strided=True)


@binding.op("positions.rope")
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str,
    interleaved: bool = False,
    repeat_angles: bool = True,
    **options: Any,
) -> Call:
    if KERNEL["strided"]:
        function = lookup("liger_kernel.ops.rope.LigerStridedRopeFunction")
        if interleaved or cos.shape[:-2].numel() > 1:
            raise Unsupported("it rotates halves, by one table for the whole batch")
        own = "tbhd" if layout == "tbhd" else "bthd"
        angles = [table.flatten(0, -2) for table in (cos, sin)]
        options["seq_dim"] = own.index("t")
    elif interleaved:
        function = lookup("liger_kernel.ops.llama4_rope.LigerLlama4RopeFunction")
        own = "bthd"
        angles = [torch.complex(cos.float(), sin.float())]
    else:
        function = liger_layer("rope", "liger_rotary_pos_emb")
        own = "bhtd"
        # transformers holds each angle twice, once for each half of a head.
        angles = [side_by_side(table, table) if repeat_angles else table for table in (cos, sin)]
    if not repeat_angles:
        options["rotary_dim"] = 2 * cos.shape[-1]
    run = with_options(function, viewed(q, layout, own), viewed(k, layout, own), *angles, **options)
    return viewing(run, own, layout)
