"""GroupNorm of a contiguous tensor, on the per-channel reductions.

Each (sample, channel) plane is treated as a channel of one long image, so a few large groups fill the GPU
as well as many small ones. What lies between the passes is arithmetic on (N, G, C / G) values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.activation import IDENTITY
from impl.norms.kernels.abn import gradient_sums
from impl.norms.kernels.launching import launch
from impl.norms.kernels.moments import mean_var
from impl.norms.kernels.tiles import offsets, own_tile, per_channel, tiling


def forward(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each group's mean and sqrt(var + eps) as (N, G, 1)."""
    mean, var = (moment.view(-1, groups, 1) for moment in mean_var(x.view(1, len(x) * groups, -1)))
    std = (var + eps).sqrt()
    scale = 1 / std if weight is None else weight.float().reshape(groups, -1) / std
    shift = std.new_zeros(()) if bias is None else bias.float().reshape(groups, -1)
    return _combine(x, mean, scale, shift), mean, std


def backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, std: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    (batch, channels), groups = x.shape[:2], mean.shape[1]
    flat, dy = x.view(1, batch * channels, -1), dy.reshape(1, batch * channels, -1)
    # With the group's deviation for a weight and its mean for a bias, ABN's y is the normalised x.
    sums = gradient_sums(flat, dy, _by_plane(std, x, groups), _by_plane(mean, x, groups), 0.0, IDENTITY)
    edy, eydy = (each.view(batch, groups, -1) for each in sums[:2])
    gain = 1 / std if weight is None else weight.float().reshape(groups, -1) / std
    count = x.numel() // (batch * groups)
    shift = (gain * edy).sum(2, keepdim=True) / -count
    scale = (gain * eydy).sum(2, keepdim=True) / (std * -count)
    return _combine(x, mean, scale, shift, dy, gain), eydy.sum(0).flatten(), edy.sum(0).flatten()


def _by_plane(values: Tensor, x: Tensor, groups: int) -> Tensor:
    return values.expand(len(x), groups, x.shape[1] // groups).contiguous().view(-1)


def _combine(
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    shift: Tensor,
    dy: Tensor | None = None,
    gain: Tensor | None = None,
) -> Tensor:
    out, flat = torch.empty_like(x), x.view(1, len(x) * x.shape[1], -1)
    cut = tiling(flat) if dy is None else tiling(flat, dy)
    vectors = [None if v is None else _by_plane(v, x, mean.shape[1]) for v in (mean, scale, shift, gain)]
    arguments = (out, cut.steps(flat), dy, cut.steps(flat if dy is None else dy), *vectors, cut.sizes)
    launch(combine_kernel, cut.tiles, flat, *arguments, **cut.constants)
    return out


@triton.jit
def combine_kernel(
    x: tl.tensor,
    out: tl.tensor,
    steps: tl.tuple,
    dy: tl.tensor,
    dy_steps: tl.tuple,
    mean: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    gain: tl.tensor,
    sizes: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """out = (x - mean) scale + shift, plus dy gain in the backward pass. Moves each tensor once."""
    channel, sample, inside = own_tile(sizes, HEIGHT, WIDTH, INDEX)
    here = offsets(channel, sample, sizes, steps, ALIGN)
    centred = tl.load(x + here, inside, 0.0).to(tl.float32) - per_channel(mean, channel, sizes)
    result = centred * per_channel(scale, channel, sizes) + per_channel(shift, channel, sizes)
    if dy is not None:
        gradients = tl.load(dy + offsets(channel, sample, sizes, dy_steps, ALIGN), inside, 0.0)
        result += gradients.to(tl.float32) * per_channel(gain, channel, sizes)
    tl.store(out + here, result, inside)
