"""In-Place ABN's training step where a channel fits in registers: 2 launches and 5 passes, not 6 and 8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.activation import Activation, saturation
from impl.norms.kernels.abn import affine, store_activated
from impl.norms.kernels.activations import undone
from impl.norms.kernels.launching import dense, launch, overwriting, power_of_two
from impl.norms.kernels.moments import move_towards
from impl.norms.kernels.tiles import Tiling, offsets, per_channel, planes, tiling, within

MOST_SAMPLES = 16384
# With so few registers two programs share a multiprocessor, and one loads while the other sums.
_TWO_AT_ONCE = {} if torch.version.hip else {"maxnreg": 64}


def fit(x: Tensor) -> bool:
    """A program that took one of several interleaved channels would waste most of what it reads."""
    return x.is_contiguous() and x.stride(1) > 1 and 0 < x.numel() <= MOST_SAMPLES * x.shape[1]


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor] | None,
    momentum: float,
    eps: float,
    activation: Activation,
) -> Tensor:
    """Returns the variances."""
    var = x.new_empty(x.shape[1], dtype=torch.float32)
    with overwriting(x, planes(x)) as z:
        cut = tiling(z)
        launch(
            forward_kernel,
            cut.channels,
            z,
            cut.steps(z),
            dense(weight),
            dense(bias),
            var,
            *(running or (None, None)),
            tuple(average.stride(0) for average in running) if running else (0, 0),
            cut.sizes,
            float(momentum),
            float(eps),
            float(activation.param),
            **_constants(cut, activation),
            **_TWO_AT_ONCE,
        )
    if running:
        torch.autograd.graph.increment_version(running)
    return var


def backward(
    z: Tensor,
    dz: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    shape, z, dz = z.shape, z.reshape(planes(z)), dz.reshape(planes(z))
    dx, dweight, dbias = torch.empty_like(z), torch.empty_like(var), torch.empty_like(var)
    cut = tiling(z, dz, dx)
    launch(
        backward_kernel,
        cut.channels,
        z,
        cut.steps(z),
        dz,
        cut.steps(dz),
        dx,
        cut.steps(dx),
        var,
        dense(weight),
        dense(bias),
        dweight,
        dbias,
        cut.sizes,
        float(eps),
        float(activation.param),
        saturation(z.dtype),
        **_constants(cut, activation),
    )
    return dx.view(shape), dweight, dbias


def _constants(cut: Tiling, activation: Activation) -> dict[str, Any]:
    width = max(power_of_two(cut.samples), 512)
    warps = min(width // 512, 16)
    return {"ACTIVATION": activation.name, "WIDTH": width, "ALIGN": cut.align, "num_warps": warps}


@triton.jit
def own_channel(sizes: tl.tuple, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    channel, sample = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WIDTH)
    return channel, sample, within(channel, sample, sizes)


@triton.jit
def forward_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    variances: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    running_steps: tl.tuple,
    sizes: tl.tuple,
    momentum: tl.tensor,
    eps: tl.tensor,
    param: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """The statistics, and x = activation((x - mean) g / sqrt(var + eps) + bias). Reads and writes x once."""
    channel, sample, inside = own_channel(sizes, WIDTH)
    addresses = x + offsets(channel, sample, sizes, x_steps, ALIGN)
    values = tl.load(addresses, inside, 0.0).to(tl.float32)
    count = tl.cast(sizes[1], tl.float32)
    mean = tl.div_rn(tl.sum(values, 1), count)
    values = tl.where(inside, values - mean[:, None], 0.0)
    squares = tl.sum(values * values, 1)
    gain, shift = affine(weight, bias, channel, sizes, eps)
    u = values * (gain * tl.rsqrt(squares / count + eps)[:, None]) + shift
    store_activated(addresses, u, inside, param, ACTIVATION)
    tl.store(variances + channel, squares / count)
    if running_mean is not None:
        move_towards(running_mean + channel * running_steps[0], mean, momentum, channel < sizes[0])
        unbiased = squares / (count - 1)
        move_towards(running_var + channel * running_steps[1], unbiased, momentum, channel < sizes[0])


@triton.jit
def backward_kernel(
    z: tl.tensor,
    z_steps: tl.tuple,
    dz: tl.tensor,
    dz_steps: tl.tuple,
    dx: tl.tensor,
    dx_steps: tl.tuple,
    var: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    param: tl.tensor,
    saturated: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """dx = (du - edz / m - y eydz / m) g / sqrt(var + eps), with its sums. One pass over z, dz and dx."""
    channel, sample, inside = own_channel(sizes, WIDTH)
    values = tl.load(z + offsets(channel, sample, sizes, z_steps, ALIGN), inside, 0.0)
    gradients = tl.load(dz + offsets(channel, sample, sizes, dz_steps, ALIGN), inside, 0.0)
    u, du = undone(values.to(tl.float32), gradients.to(tl.float32), param, saturated, ACTIVATION)
    gain, shift = affine(weight, bias, channel, sizes, eps)
    count = tl.cast(sizes[1], tl.float32)
    edz = tl.sum(du, 1, keep_dims=True)
    eydz = tl.sum((u - shift) * du, 1, keep_dims=True) / gain
    du = du - edz / count - (u - shift) * (eydz / (count * gain))
    scale = gain * tl.rsqrt(per_channel(var, channel, sizes) + eps)
    tl.store(dx + offsets(channel, sample, sizes, dx_steps, ALIGN), du * scale, inside)
    if weight is not None:
        eydz = tl.where(per_channel(weight, channel, sizes) < 0, -eydz, eydz)
    tl.store(dweight + channel[:, None], eydz)
    tl.store(dbias + channel[:, None], edz)
