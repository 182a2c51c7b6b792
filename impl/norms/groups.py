"""GroupNorm."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from impl.norms.arguments import check_eps, check_input, check_vectors, on_kernels, widened


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample of `x` (N, C, ...), then scale and shift by channel."""
    check_input("x", x, 2)
    check_vectors(x, 1, weight=weight, bias=bias)
    check_eps(eps)
    batch, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    if groups < 1 or channels % groups:
        raise ValueError(f"groups={groups!r} must be positive and divide the {channels} channels of x")
    if on_kernels(x):
        return _GroupNorm.apply(x.contiguous(), groups, weight, bias, eps)
    y = widened(x).reshape(batch, groups, channels // groups * positions)
    y = y - y.mean(-1, keepdim=True)
    y = (y / (y.square().mean(-1, keepdim=True) + eps).sqrt()).reshape(batch, channels, positions)
    y = y if weight is None else y * widened(weight)[:, None]
    y = y if bias is None else y + widened(bias)[:, None]
    return y.to(x.dtype).reshape(x.shape)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        from impl.norms.kernels import groups as kernels

        y, means, variances = kernels.forward(x, groups, weight, bias, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, bias, means, variances)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        from impl.norms.kernels import groups as kernels

        x, weight, bias, means, variances = ctx.saved_tensors
        _, _, needs_weight, needs_bias, _ = ctx.needs_input_grad
        dweight = weight.new_empty(weight.shape) if needs_weight else None
        dbias = bias.new_empty(bias.shape) if needs_bias else None
        dx = kernels.backward(x, dy, weight, means, variances, dweight, dbias, ctx.eps)
        return dx, None, dweight, dbias, None
