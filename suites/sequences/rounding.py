"""The roundings that every tiled kernel makes, for the oracles' runs in a case's own dtype.

Such a run tells the engine what plain torch loses, and on a CPU it loses less than any kernel can: tensor
cores round their operands, and a backward pass that keeps no scores subtracts terms that were rounded apart.
A gradient that is truly zero then comes out as a rounding of those terms. Nothing here acts in float64, so
the truth is that of the formula alone.
"""

from typing import Any

import torch
from torch import Tensor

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


def lost_in_scores(q: Tensor, k: Tensor, v: Tensor, chunk: int, dtype: torch.dtype) -> Tensor | float:
    """What an output gains when the product of each chunk's scores and values has rounded operands.

    A recurrence has no scores, so its own run would not show this.
    """
    if q.dtype != torch.float32 or not q.shape[1]:
        return 0.0
    losses = []
    for queries, keys, values in zip(*(x.transpose(1, 2).split(chunk, 2) for x in (q, k, v)), strict=True):
        scores = (queries @ keys.mT).tril()
        rounded = operand(operand(scores, dtype) @ operand(values, dtype), dtype)
        losses.append(rounded - scores @ values)
    return torch.cat(losses, dim=2).transpose(1, 2)
