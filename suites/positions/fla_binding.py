"""How fla-core spells RoPE: one call for the queries and one for the keys."""

from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

from ..calling import Call, renamed, with_options
from .arguments import viewed, viewing

binding = Binding("fla-core", module="fla")


@binding.op("positions.rope")
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, layout: str, repeat_angles: bool = True, **options: Any
) -> Call:
    if cos.shape[:-2].numel() > 1:
        raise Unsupported("it takes one table for the whole batch")
    function = lookup("fla.modules.rotary.rotary_embedding")
    options = renamed(options, offsets="seqlen_offsets", in_place="inplace")
    angles = [table.flatten(0, -2) for table in (cos, sin)]
    calls = [with_options(function, viewed(x, layout, "bthd"), *angles, **options) for x in (q, k)]
    return viewing(lambda: [call() for call in calls], "bthd", layout)
