"""Leaky ReLU and ELU, forwards and backwards, for use inside other kernels and on their own."""

import triton
import triton.language as tl
from torch import Tensor

from impl.norms.activation import Activation, saturation
from impl.norms.kernels.launching import ceil_div, launch, overwriting

BLOCK = 2048


def apply_(z: Tensor, activation: Activation) -> None:
    with overwriting(z.permute(_memory_order(z)), (z.numel(),)) as flat:
        arguments = (flat, flat.stride(0), z.numel(), float(activation.param))
        launch(apply_kernel, ceil_div(z.numel(), BLOCK), *arguments, ACTIVATION=activation.name, BLOCK=BLOCK)


def undo_(z: Tensor, dz: Tensor, activation: Activation) -> None:
    order, count = _memory_order(z), z.numel()
    with overwriting(z.permute(order), (count,)) as flat, overwriting(dz.permute(order), (count,)) as dflat:
        launch(
            undo_kernel,
            ceil_div(count, BLOCK),
            flat,
            flat.stride(0),
            dflat,
            dflat.stride(0),
            count,
            float(activation.param),
            saturation(z.dtype),
            ACTIVATION=activation.name,
            BLOCK=BLOCK,
        )


def _memory_order(z: Tensor) -> list[int]:
    """The permutation under which a dense tensor, channels-last or not, flattens without a copy."""
    return sorted(range(z.dim()), key=z.stride, reverse=True)


@triton.jit
def activated(u: tl.tensor, param: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "leaky_relu":
        u = tl.where(u < 0, u * param, u)
    if ACTIVATION == "elu":
        # Near 0, exp(u) - 1 cancels. This much of its series is exact in float32 up to 1/4.
        tail = 1 / 24 + u * (1 / 120 + u * (1 / 720 + u * (1 / 5040)))
        series = u + u * u * (1 / 2 + u * (1 / 6 + u * tail))
        u = tl.where(u < 0, param * tl.where(u > -0.25, series, tl.exp(u) - 1), u)
    return u


@triton.jit
def undone(
    z: tl.tensor, dz: tl.tensor, param: tl.tensor, saturated: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The activation's input and that input's gradient."""
    if ACTIVATION == "leaky_relu":
        dz = tl.where(z < 0, dz * param, dz)
        z = tl.where(z < 0, z * tl.div_rn(1.0, param), z)
    if ACTIVATION == "elu":
        dz = tl.where(z < 0, dz * tl.maximum(z + param, 0.0), dz)
        ratio = tl.maximum(z * tl.div_rn(1.0, param), saturated)
        # log1p: the last factor makes up for what rounding 1 + ratio lost.
        rounded = 1 + ratio
        z = tl.where(z < 0, tl.where(rounded == 1, ratio, tl.log(rounded) * (ratio / (rounded - 1))), z)
    return z, dz


@triton.jit
def apply_kernel(
    z: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    param: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """z = activation(z). Reads and writes z once."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(z + index * step, index < count, 0.0).to(tl.float32)
    tl.store(z + index * step, activated(values, param, ACTIVATION), index < count)


@triton.jit
def undo_kernel(
    z: tl.tensor,
    z_step: tl.tensor,
    dz: tl.tensor,
    dz_step: tl.tensor,
    count: tl.tensor,
    param: tl.tensor,
    saturated: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Replaces the activation's output and gradient with its input's. Reads and writes each once."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    values = tl.load(z + index * z_step, inside, 0.0).to(tl.float32)
    gradients = tl.load(dz + index * dz_step, inside, 0.0).to(tl.float32)
    values, gradients = undone(values, gradients, param, saturated, ACTIVATION)
    tl.store(z + index * z_step, values, inside)
    tl.store(dz + index * dz_step, gradients, inside)
