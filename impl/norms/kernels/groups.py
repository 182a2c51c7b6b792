"""GroupNorm of a contiguous tensor. A training step moves it 8 times.

Each (sample, channel) plane is treated as a channel of one long image, so a few large groups fill the GPU
as well as many small ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.kernels import columns
from impl.norms.kernels.launching import dense, launch
from impl.norms.kernels.moments import mean_var
from impl.norms.kernels.tiles import offsets, own_band, own_tile, per_channel, tiling, within

# The partial sums that `group_sums_kernel` reads in one step.
SUMS_AT_ONCE = 256


def forward(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the mean and variance of each group of each sample."""
    batch, channels = x.shape[:2]
    means, variances = mean_var(x.view(1, batch * groups, -1))
    y, flat = torch.empty_like(x), x.view(1, batch * channels, -1)
    cut = tiling(flat)
    launch(
        forward_kernel,
        cut.tiles,
        flat,
        y,
        cut.steps(flat),
        means,
        variances,
        dense(weight),
        dense(bias),
        cut.sizes,
        channels,
        channels // groups,
        float(eps),
        **cut.constants,
    )
    return y, means, variances


def backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    means: Tensor,
    variances: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    eps: float,
) -> Tensor:
    """Returns dx, and fills `dweight` and `dbias`."""
    batch, channels = x.shape[:2]
    group_size = batch * channels // len(means)
    flat, dy, weight = x.view(1, batch * channels, -1), dy.reshape(1, batch * channels, -1), dense(weight)
    cut = tiling(flat, dy)
    inputs = (flat, cut.steps(flat), dy, cut.steps(dy), means, variances)
    sizes = (cut.sizes, channels, group_size, float(eps))

    dweights = means.new_empty((batch * cut.splits, channels))
    dbiases = torch.empty_like(dweights)
    arguments = (*inputs, dweights, dbiases, cut.splits, cut.span, *sizes)
    launch(plane_sums_kernel, cut.bands * cut.splits, *arguments, **cut.constants)

    alongs, levels = torch.empty_like(means), torch.empty_like(means)
    tensors = (dweights, dbiases, weight, alongs, levels)
    launch(group_sums_kernel, len(means), *tensors, cut.splits, channels, group_size, BLOCK=SUMS_AT_ONCE)

    dx = torch.empty_like(x)
    launch(backward_kernel, cut.tiles, *inputs, weight, alongs, levels, dx, *sizes, **cut.constants)
    columns.add_up((dweights, dweight), (dbiases, dbias))
    return dx


@triton.jit
def of_group(vector: tl.tensor, plane: tl.tensor, group_size: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """For each plane, its group's value, as a column."""
    return tl.load(vector + plane // group_size, plane < sizes[0], 1.0)[:, None]


@triton.jit
def forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    steps: tl.tuple,
    means: tl.tensor,
    variances: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sizes: tl.tuple,
    channels: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """y = (x - mean) / sqrt(var + eps) * weight + bias. Reads x and writes y once."""
    plane, sample, inside = own_tile(sizes, HEIGHT, WIDTH, INDEX)
    here = offsets(plane, sample, sizes, steps, ALIGN)
    values = tl.load(x + here, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(of_group(variances, plane, group_size, sizes) + eps)
    if weight is not None:
        scale *= per_channel(weight, plane % channels, sizes)
    result = (values - of_group(means, plane, group_size, sizes)) * scale
    if bias is not None:
        result += per_channel(bias, plane % channels, sizes)
    tl.store(y + here, result, inside)


@triton.jit
def plane_sums_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    dy: tl.tensor,
    dy_steps: tl.tuple,
    means: tl.tensor,
    variances: tl.tensor,
    dweights: tl.tensor,
    dbiases: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    sizes: tl.tuple,
    channels: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """sum(dy xhat) and sum(dy) over one span of a plane, into (N, splits, C). Reads x and dy once."""
    plane, split = own_band(tl.program_id(0), sizes, HEIGHT)
    start = split.to(INDEX) * span
    mean = of_group(means, plane, group_size, sizes)
    rstd = tl.rsqrt(of_group(variances, plane, group_size, sizes) + eps)
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for tile in range(tl.cdiv(tl.minimum(sizes[1] - start, span), WIDTH)):
        sample = start + tile * WIDTH + tl.arange(0, WIDTH)
        inside = within(plane, sample, sizes)
        values = tl.load(x + offsets(plane, sample, sizes, x_steps, ALIGN), inside, 0.0).to(tl.float32)
        gradients = tl.load(dy + offsets(plane, sample, sizes, dy_steps, ALIGN), inside, 0.0).to(tl.float32)
        products += (values - mean) * gradients
        sums += gradients
    out = ((plane // channels * splits + split) * channels + plane % channels)[:, None]
    real = (plane < sizes[0])[:, None]
    tl.store(dweights + out, tl.sum(products, 1, keep_dims=True) * rstd, real)
    tl.store(dbiases + out, tl.sum(sums, 1, keep_dims=True), real)


@triton.jit
def group_sums_kernel(
    dweights: tl.tensor,
    dbiases: tl.tensor,
    weight: tl.tensor,
    alongs: tl.tensor,
    levels: tl.tensor,
    splits: tl.tensor,
    channels: tl.tensor,
    group_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """sum(h xhat) and sum(h) over one group of one sample, with h = dy weight, from its planes' sums."""
    group = tl.program_id(0).to(tl.int64)
    image, first = group * group_size // channels, group * group_size % channels
    along = tl.zeros((BLOCK,), tl.float32)
    level = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, splits * group_size, BLOCK):
        index = start + tl.arange(0, BLOCK)
        inside = index < splits * group_size
        channel = first + index % group_size
        here = (image * splits + index // group_size) * channels + channel
        scale = 1.0
        if weight is not None:
            scale = tl.load(weight + channel).to(tl.float32)
        along += tl.load(dweights + here, inside, 0.0) * scale
        level += tl.load(dbiases + here, inside, 0.0) * scale
    tl.store(alongs + group, tl.sum(along))
    tl.store(levels + group, tl.sum(level))


@triton.jit
def backward_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    dy: tl.tensor,
    dy_steps: tl.tuple,
    means: tl.tensor,
    variances: tl.tensor,
    weight: tl.tensor,
    alongs: tl.tensor,
    levels: tl.tensor,
    dx: tl.tensor,
    sizes: tl.tuple,
    channels: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """dx = (h - xhat mean(h xhat) - mean(h)) / sqrt(var + eps). Reads x and dy and writes dx once."""
    plane, sample, inside = own_tile(sizes, HEIGHT, WIDTH, INDEX)
    here = offsets(plane, sample, sizes, x_steps, ALIGN)
    values = tl.load(x + here, inside, 0.0).to(tl.float32)
    h = tl.load(dy + offsets(plane, sample, sizes, dy_steps, ALIGN), inside, 0.0).to(tl.float32)
    if weight is not None:
        h *= per_channel(weight, plane % channels, sizes)
    count = tl.cast(sizes[1], tl.float32) * group_size
    rstd = tl.rsqrt(of_group(variances, plane, group_size, sizes) + eps)
    xhat = (values - of_group(means, plane, group_size, sizes)) * rstd
    along = of_group(alongs, plane, group_size, sizes) / count
    level = of_group(levels, plane, group_size, sizes) / count
    tl.store(dx + here, (h - level - xhat * along) * rstd, inside)
