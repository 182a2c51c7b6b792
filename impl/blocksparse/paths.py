"""What the Triton path and the torch path of every op share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from impl.dispatch import use_kernels

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def on_kernels(x: Tensor) -> bool:
    """The kernels compute in float32, so float64 and integers take the torch path."""
    return x.dtype in KERNEL_DTYPES and use_kernels(x)


def wide(x: Tensor) -> torch.dtype:
    """The dtype in which values of `x` are summed."""
    return torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype


def linear(
    x: Tensor, apply: Callable[..., Tensor], adjoint: Callable[..., Tensor], *indices: Tensor
) -> Tensor:
    """`apply(x, *indices)`, whose gradient is `adjoint(gradient, *indices)`."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, apply, adjoint, *indices)
    return apply(x, *indices)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, apply: Callable[..., Tensor], adjoint: Callable[..., Tensor], *indices: Tensor
    ) -> Tensor:
        ctx.adjoint = adjoint
        ctx.save_for_backward(*indices)
        return apply(x, *indices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        indices = ctx.saved_tensors
        return ctx.adjoint(gradient, *indices), None, None, *[None] * len(indices)
