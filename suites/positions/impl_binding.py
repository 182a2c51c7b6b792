"""How `impl` spells RoPE."""

from typing import Any

from torch import Tensor

from harness import Binding, lookup

from ..calling import Call, with_options

binding = Binding("impl", module="impl")


@binding.op("positions.rope")
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    repeat_angles: bool = True,
    in_place: bool = False,
    **options: Any,
) -> Call:
    angles = [table.squeeze(1) if table.dim() == 4 else table for table in (cos, sin)]
    return with_options(lookup("impl.positions.rope"), q, k, *angles, **options)
