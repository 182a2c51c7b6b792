"""The roundings that every tiled kernel makes, for the oracles' runs in a case's own dtype.

Such a run tells the engine what plain torch loses, and on a CPU it loses less than any kernel can: tensor
cores round their operands, and a backward pass that keeps no scores subtracts terms that were rounded apart.
A gradient that is truly zero then comes out as a rounding of those terms. Nothing here acts in float64, so
the truth is that of the formula alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHUNK = 64
"""The tokens that a kernel takes together, and so between two of the states of `output_chunk_states`."""
_TF32_BITS = -(2**13)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Nothing overflows here: an infinite error would excuse any result."""
    bits = _TF32_BITS << 3 if dtype == torch.bfloat16 else _TF32_BITS  # tf32 has float16's mantissa.
    integers = x.contiguous().view(torch.int32)
    if dtype != torch.float32:  # A conversion rounds to the nearest, and tensor cores truncate.
        integers = integers - bits // 2
    rounded = (integers & bits).view(torch.float32)
    if dtype == torch.float16:
        return torch.where(x.abs() < torch.finfo(dtype).smallest_normal, x.half().float(), rounded)
    return rounded


class _Operand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = dtype
        return _rounded(x, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rounded(gradient, ctx.dtype), None


def operand(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, and later its gradient, as a product of `dtype` tensors receives them."""
    return _Operand.apply(x, dtype) if x.dtype == torch.float32 else x


def under_gate(x: Tensor, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` itself, through which the gate's gradient gains the rounding of the gradient of `x`.

    Kernels take a gate's gradient as the sum, over the later tokens, of q dq - k dk.
    """
    if gate is None or x.dtype != torch.float32:
        return x
    total = gate.cumsum(1)
    if gate.dim() < x.dim():
        total = total[..., None]
    zero = x.detach() * (total - total.detach())
    return x + (operand(zero, dtype) - zero)


def lost_in_scores(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor | float:
    """What an output gains when the product of each chunk's scores and values has rounded operands.

    A recurrence has no scores, so its own run would not show this.
    """
    if q.dtype != torch.float32 or not q.shape[1]:
        return 0.0
    losses = []
    for queries, keys, values in zip(*(x.transpose(1, 2).split(CHUNK, 2) for x in (q, k, v)), strict=True):
        scores = (queries @ keys.mT).tril()
        rounded = operand(operand(scores, dtype) @ operand(values, dtype), dtype)
        losses.append(rounded - scores @ values)
    return torch.cat(losses, dim=2).transpose(1, 2)


def lost_in_solving(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, gate: Tensor | None, state: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    """What the delta rule's results gain when it goes a chunk at a time with rounded operands.

    A chunk's writes then come from the inverse of a triangular matrix. Where keys point one way, its terms
    are far larger than their sum, and a recurrence never forms them.
    """
    if gate is None:
        gate = q.new_zeros(q.shape[:3])
    rounded = delta_rule_by_chunks(q, k, v, beta, gate, state, lambda x: operand(x, dtype))
    exact = delta_rule_by_chunks(q, k, v, beta, gate, state, lambda x: x)
    return {name: (rounded[name] - exact[name]).nan_to_num(0, 0, 0) for name in rounded}


def delta_rule_by_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    gate: Tensor,
    state: Tensor,
    rounded: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    outputs = []
    chunks = (x.transpose(1, 2).split(CHUNK, 2) for x in (q, k, v, beta, gate[..., None]))
    for queries, keys, values, betas, gates in zip(*chunks, strict=True):
        total = gates.cumsum(2)
        decay = (total - total.mT).tril().exp().tril()
        identity = torch.eye(keys.shape[2], dtype=keys.dtype)
        overlaps = (betas * keys @ keys.mT * decay).tril(-1)
        inverse = rounded(torch.linalg.solve_triangular(identity + overlaps, identity, upper=False))
        erasing = rounded(inverse @ rounded(betas * keys * total.exp()))
        start = rounded(state)
        written = rounded(rounded(inverse @ rounded(betas * values)) - erasing @ start)
        outputs.append(queries * total.exp() @ start + rounded(queries @ keys.mT * decay) @ written)
        last = total[:, :, -1:]
        state = state * last.exp() + keys.mT @ rounded(written * (last - total).exp())
    return {"output": torch.cat(outputs, dim=2).transpose(1, 2), "final_state": state}
