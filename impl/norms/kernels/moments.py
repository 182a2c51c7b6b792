"""Each channel's mean and variance, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.kernels.launching import ceil_div, launch, power_of_two
from impl.norms.kernels.tiles import MOST_SPLITS, offsets, own_band, planes, tiling, within


def mean_var(
    x: Tensor, running: tuple[Tensor, Tensor] | None = None, momentum: float = 0.0
) -> tuple[Tensor, Tensor]:
    x = x.reshape(planes(x))
    cut = tiling(x)
    partials = x.new_empty((cut.channels, cut.splits, 2), dtype=torch.float32)
    arguments = (x, cut.steps(x), partials, cut.sizes, cut.splits, cut.span)
    launch(partial_moments_kernel, cut.bands * cut.splits, *arguments, **cut.constants)

    mean, var = partials.new_empty(cut.channels), partials.new_empty(cut.channels)
    width = max(power_of_two(cut.splits), 16)
    height = MOST_SPLITS // width
    launch(
        merge_moments_kernel,
        ceil_div(cut.channels, height),
        partials,
        mean,
        var,
        *(running or (None, None)),
        *([average.stride(0) for average in running] if running else (0, 0)),
        float(momentum),
        cut.channels,
        cut.samples,
        cut.splits,
        cut.span,
        HEIGHT=height,
        WIDTH=width,
    )
    if running:
        torch.autograd.graph.increment_version(running)
    return mean, var


@triton.jit
def partial_moments_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    partials: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    span: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The mean and the sum of squared deviations of one span of samples. Reads x once.

    Sums are taken about the mean of the span's first tile, so a large common offset cancels before
    anything is squared.
    """
    channel, split = own_band(tl.program_id(0), sizes, HEIGHT)
    start = split.to(INDEX) * span
    count = tl.minimum(sizes[1] - start, span)
    sample = start + tl.arange(0, WIDTH)
    inside = within(channel, sample, sizes)
    values = tl.load(x + offsets(channel, sample, sizes, x_steps, ALIGN), inside, 0.0).to(tl.float32)
    pivot = tl.div_rn(tl.sum(values, 1), tl.minimum(count, WIDTH).to(tl.float32))
    sums = tl.where(inside, values - pivot[:, None], 0.0)
    squares = sums * sums
    for tile in range(1, tl.cdiv(count, WIDTH)):
        sample = start + tile * WIDTH + tl.arange(0, WIDTH)
        inside = within(channel, sample, sizes)
        values = tl.load(x + offsets(channel, sample, sizes, x_steps, ALIGN), inside, 0.0).to(tl.float32)
        deviations = tl.where(inside, values - pivot[:, None], 0.0)
        sums += deviations
        squares += deviations * deviations
    total = tl.sum(sums, 1)
    shift = total / count.to(tl.float32)
    out = partials + (channel * splits + split) * 2
    tl.store(out, pivot + shift, channel < sizes[0])
    tl.store(out + 1, tl.sum(squares, 1) - total * shift, channel < sizes[0])


@triton.jit
def merge_moments_kernel(
    partials: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    mean_step: tl.tensor,
    var_step: tl.tensor,
    momentum: tl.tensor,
    channels: tl.tensor,
    samples: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """mean = sum(n_i mean_i) / m and var = sum(squares_i + n_i (mean_i - mean)^2) / m, over the spans."""
    channel = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    split = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    real = channel < channels
    inside = real[:, None] & (split < splits)
    pairs = partials + (channel[:, None] * splits + split) * 2
    counts = tl.maximum(tl.minimum(samples - split * span, span), 0).to(tl.float32)
    count = tl.cast(samples, tl.float32)
    pivot = tl.load(partials + channel * splits * 2, real, 0.0)
    shifts = tl.where(inside, tl.load(pairs, inside, 0.0) - pivot[:, None], 0.0)
    shift = tl.sum(counts * shifts, 1) / count
    apart = shifts - shift[:, None]
    squares = tl.sum(tl.load(pairs + 1, inside, 0.0) + counts * apart * apart, 1)
    squares = tl.where(squares < 0, 0.0, squares)
    tl.store(means + channel, pivot + shift, real)
    tl.store(variances + channel, squares / count, real)
    if running_mean is not None:
        move_towards(running_mean + channel * mean_step, pivot + shift, momentum, real)
        move_towards(running_var + channel * var_step, squares / (count - 1), momentum, real)


@triton.jit
def move_towards(averages: tl.tensor, values: tl.tensor, momentum: tl.tensor, mask: tl.tensor) -> None:
    moved = tl.load(averages, mask, 0.0).to(tl.float32) * (1 - momentum) + values * momentum
    # Several warps may hold one channel, and none may read what another has already moved.
    tl.debug_barrier()
    tl.store(averages, moved, mask)
