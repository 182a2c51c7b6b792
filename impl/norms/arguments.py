"""What the norms accept, and which path and precision an input gets."""

import math

import torch
from torch import Tensor

from impl.dispatch import use_kernels

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def on_kernels(x: Tensor) -> bool:
    """The kernels compute in float32, so float64 takes the torch path. So does an empty tensor."""
    return x.dtype in KERNEL_DTYPES and x.numel() > 0 and use_kernels(x)


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype of its statistics. It is `x` itself in float32 and float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def samples(x: Tensor) -> int:
    """How many elements each channel of an (N, C, ...) tensor has."""
    return x.shape[0] * math.prod(x.shape[2:])


def check_input(name: str, x: Tensor, least_rank: int) -> None:
    if not x.is_floating_point():
        raise TypeError(f"{name} is {x.dtype}; it must be floating-point")
    if x.dim() < least_rank:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {least_rank} or more dimensions")


def check_alike(name: str, other: Tensor, x: Tensor) -> None:
    if (other.shape, other.dtype, other.device) != (x.shape, x.dtype, x.device):
        raise ValueError(
            f"{name} is {tuple(other.shape)} {other.dtype} on {other.device}; "
            f"it must be {tuple(x.shape)} {x.dtype} on {x.device}"
        )


def check_vectors(x: Tensor, dim: int, **vectors: Tensor | None) -> None:
    """Each has one value for each index of `x` along `dim`, in any floating-point dtype."""
    for name, vector in vectors.items():
        if vector is None:
            continue
        check_input(name, vector, 0)
        if vector.shape != (x.shape[dim],) or vector.device != x.device:
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)} on {vector.device}; an input of shape "
                f"{tuple(x.shape)} needs ({x.shape[dim]},) on {x.device}"
            )


def check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps={eps!r}: it must be finite and not negative")


def check_writable(name: str, x: Tensor) -> None:
    """torch makes these checks for its own in-place ops, and cannot make them for a kernel."""
    if x.numel() and any(size > 1 and step == 0 for size, step in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name} is expanded, so it cannot be overwritten; pass {name}.clone()")
    base = x if x._base is None else x._base
    if torch.is_grad_enabled() and base.is_leaf and base.requires_grad:
        raise ValueError(
            f"{name} is a leaf that requires a gradient, or a view of one, so it cannot be overwritten; "
            f"pass {name}.clone()"
        )
