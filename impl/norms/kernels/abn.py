"""In-Place ABN's passes. With the statistics, a training step moves the tensor 8 times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.activation import Activation, saturation
from impl.norms.kernels.activations import activated, undone
from impl.norms.kernels.launching import ceil_div, dense, launch, overwriting, power_of_two
from impl.norms.kernels.tiles import (
    MOST_SPLITS,
    offsets,
    own_band,
    own_tile,
    per_channel,
    planes,
    tiling,
    within,
)


def forward(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> None:
    with overwriting(x, planes(x)) as z:
        cut = tiling(z)
        launch(
            forward_kernel,
            cut.tiles,
            z,
            cut.steps(z),
            *map(dense, (mean, var, weight, bias)),
            cut.sizes,
            float(eps),
            float(activation.param),
            ACTIVATION=activation.name,
            **cut.constants,
        )


def gradient_sums(
    z: Tensor, dz: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    z, dz, weight = z.reshape(planes(z)), dz.reshape(planes(z)), dense(weight)
    cut = tiling(z, dz)
    partials = z.new_empty((cut.channels, cut.splits, 2), dtype=torch.float32)
    launch(
        partial_sums_kernel,
        cut.bands * cut.splits,
        z,
        cut.steps(z),
        dz,
        cut.steps(dz),
        weight,
        dense(bias),
        partials,
        cut.sizes,
        cut.splits,
        cut.span,
        float(eps),
        float(activation.param),
        saturation(z.dtype),
        ACTIVATION=activation.name,
        **cut.constants,
    )
    edz, eydz, dweight = (partials.new_empty(cut.channels) for _ in range(3))
    width = max(power_of_two(cut.splits), 16)
    height = MOST_SPLITS // width
    arguments = (partials, weight, edz, eydz, dweight, cut.channels, cut.splits)
    launch(merge_sums_kernel, ceil_div(cut.channels, height), *arguments, HEIGHT=height, WIDTH=width)
    return edz, eydz, dweight


def backward(
    z: Tensor,
    dz: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    edz: Tensor | None,
    eydz: Tensor | None,
    eps: float,
    activation: Activation,
) -> Tensor:
    shape, z, dz = z.shape, z.reshape(planes(z)), dz.reshape(planes(z))
    dx = torch.empty_like(z)
    cut = tiling(z, dz, dx)
    launch(
        backward_kernel,
        cut.tiles,
        z,
        cut.steps(z),
        dz,
        cut.steps(dz),
        dx,
        cut.steps(dx),
        *map(dense, (var, weight, bias, edz, eydz)),
        cut.sizes,
        float(eps),
        float(activation.param),
        saturation(z.dtype),
        ACTIVATION=activation.name,
        **cut.constants,
    )
    return dx.view(shape)


@triton.jit
def affine(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, sizes: tl.tuple, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """g and the bias, as columns."""
    gain = tl.full(channel.shape, 1.0, tl.float32)[:, None]
    shift = tl.full(channel.shape, 0.0, tl.float32)[:, None]
    if weight is not None:
        gain = tl.abs(per_channel(weight, channel, sizes)) + eps
    if bias is not None:
        shift = per_channel(bias, channel, sizes)
    return gain, shift


@triton.jit
def store_activated(
    addresses: tl.tensor, u: tl.tensor, inside: tl.tensor, param: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    z = activated(u, param, ACTIVATION)
    if addresses.dtype.element_ty == tl.float16:
        # The backward pass picks the slope by z < 0, so a negative value must not underflow to zero.
        z = tl.where(u < 0, tl.minimum(z, -(2.0**-24)), z)
    tl.store(addresses, z, inside)


@triton.jit
def forward_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    mean: tl.tensor,
    var: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    param: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """x = activation((x - mean) g / sqrt(var + eps) + bias). Reads and writes x once."""
    channel, sample, inside = own_tile(sizes, HEIGHT, WIDTH, INDEX)
    addresses = x + offsets(channel, sample, sizes, x_steps, ALIGN)
    values = tl.load(addresses, inside, 0.0).to(tl.float32)
    gain, shift = affine(weight, bias, channel, sizes, eps)
    scale = gain * tl.rsqrt(per_channel(var, channel, sizes) + eps)
    u = (values - per_channel(mean, channel, sizes)) * scale + shift
    store_activated(addresses, u, inside, param, ACTIVATION)


@triton.jit
def partial_sums_kernel(
    z: tl.tensor,
    z_steps: tl.tuple,
    dz: tl.tensor,
    dz_steps: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    param: tl.tensor,
    saturated: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """sum(du) and sum(y du) over one span, with y = (u - bias) / g. Reads z and dz once."""
    channel, split = own_band(tl.program_id(0), sizes, HEIGHT)
    start = split.to(INDEX) * span
    gain, shift = affine(weight, bias, channel, sizes, eps)
    inverse = 1 / gain
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for tile in range(tl.cdiv(tl.minimum(sizes[1] - start, span), WIDTH)):
        sample = start + tile * WIDTH + tl.arange(0, WIDTH)
        inside = within(channel, sample, sizes)
        values = tl.load(z + offsets(channel, sample, sizes, z_steps, ALIGN), inside, 0.0)
        gradients = tl.load(dz + offsets(channel, sample, sizes, dz_steps, ALIGN), inside, 0.0)
        u, du = undone(values.to(tl.float32), gradients.to(tl.float32), param, saturated, ACTIVATION)
        sums += du
        products += (u - shift) * du
    out = (partials + (channel * splits + split) * 2)[:, None]
    real = (channel < sizes[0])[:, None]
    tl.store(out, tl.sum(sums, 1, keep_dims=True), real)
    tl.store(out + 1, tl.sum(products, 1, keep_dims=True) * inverse, real)


@triton.jit
def merge_sums_kernel(
    partials: tl.tensor,
    weight: tl.tensor,
    edz: tl.tensor,
    eydz: tl.tensor,
    dweight: tl.tensor,
    channels: tl.tensor,
    splits: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adds up the spans' sums. The weight's gradient is eydz times the weight's sign."""
    channel = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    split = tl.arange(0, WIDTH)[None, :]
    real = channel < channels
    inside = real[:, None] & (split < splits)
    pairs = partials + (channel[:, None] * splits + split) * 2
    products = tl.sum(tl.load(pairs + 1, inside, 0.0), 1)
    tl.store(edz + channel, tl.sum(tl.load(pairs, inside, 0.0), 1), real)
    tl.store(eydz + channel, products, real)
    if weight is not None:
        products = tl.where(tl.load(weight + channel, real, 0.0) < 0, -products, products)
    tl.store(dweight + channel, products, real)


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
    edz: tl.tensor,
    eydz: tl.tensor,
    sizes: tl.tuple,
    eps: tl.tensor,
    param: tl.tensor,
    saturated: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """dx = (du - edz / m - y eydz / m) g / sqrt(var + eps). Reads z and dz and writes dx once."""
    channel, sample, inside = own_tile(sizes, HEIGHT, WIDTH, INDEX)
    values = tl.load(z + offsets(channel, sample, sizes, z_steps, ALIGN), inside, 0.0)
    gradients = tl.load(dz + offsets(channel, sample, sizes, dz_steps, ALIGN), inside, 0.0)
    u, du = undone(values.to(tl.float32), gradients.to(tl.float32), param, saturated, ACTIVATION)
    gain, shift = affine(weight, bias, channel, sizes, eps)
    if edz is not None:
        count = tl.cast(sizes[1], tl.float32)
        slope = per_channel(eydz, channel, sizes) / (count * gain)
        du = du - per_channel(edz, channel, sizes) / count - (u - shift) * slope
    scale = gain * tl.rsqrt(per_channel(var, channel, sizes) + eps)
    tl.store(dx + offsets(channel, sample, sizes, dx_steps, ALIGN), du * scale, inside)
