"""Cuts (N, C, S) tensors into tiles of channels by samples, whichever way they lie in memory.

A channel's samples are numbered n S + s, so a tile runs on from one image into the next and small feature
maps leave no lanes idle.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from impl.norms.kernels.launching import ceil_div, multiprocessors

TILE = 2048
WARPS = 4
# A reduction starts about this many programs for each multiprocessor, and each loops over its tiles.
PROGRAMS_EACH = 32
# One program holds all the partial sums of a channel.
MOST_SPLITS = 1024


def planes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


@dataclass(frozen=True)
class Tiling:
    channels: int
    samples: int
    positions: int
    height: int
    """Channels in a tile."""
    align: int
    """Divides S and the outer strides. Triton only notices multiples of 16, and 14 x 14 is not one."""
    splits: int
    """How many programs share the reduction of one channel."""
    span: int
    """The samples that each of them takes."""

    @property
    def bands(self) -> int:
        return ceil_div(self.channels, self.height)

    @property
    def tiles(self) -> int:
        return self.bands * ceil_div(self.samples, TILE // self.height)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.channels, self.samples, self.positions // self.align

    @property
    def constants(self) -> dict[str, Any]:
        return {
            "HEIGHT": self.height,
            "WIDTH": TILE // self.height,
            "ALIGN": self.align,
            # Sample numbers are divided by S, which is several times slower in 64 bits.
            "INDEX": tl.int64 if self.samples > 2**30 else tl.int32,
            "num_warps": WARPS,
        }

    def steps(self, x: Tensor) -> tuple[int, int, int]:
        return x.stride(0) // self.align, x.stride(1) // self.align, x.stride(2)


def tiling(*tensors: Tensor) -> Tiling:
    """For (N, C, S) tensors of one shape. The tiles follow the memory layout of the first."""
    x = tensors[0]
    batch, channels, positions = x.shape
    samples = batch * positions
    if x.stride(1) == 1 and channels > 1:
        height = 64 if channels > 16 else 16
    else:
        height = 1 if samples > TILE // 2 else 8
    align = math.gcd(8, positions, *(step for tensor in tensors for step in tensor.stride()[:2]))
    width = TILE // height
    wanted = min(ceil_div(PROGRAMS_EACH * multiprocessors(x.device), ceil_div(channels, height)), MOST_SPLITS)
    span = ceil_div(samples, wanted * width) * width
    return Tiling(channels, samples, positions, height, align, ceil_div(samples, span), span)


@triton.jit
def own_band(program: tl.tensor, sizes: tl.tuple, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's channels, and its place along their samples."""
    bands = tl.cdiv(sizes[0], HEIGHT)
    return (program % bands).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT), program // bands


@triton.jit
def own_tile(
    sizes: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's channels, samples and mask. It counts from the end, which a reduction just left in L2."""
    channel, place = own_band(tl.num_programs(0) - 1 - tl.program_id(0), sizes, HEIGHT)
    sample = place.to(INDEX) * WIDTH + tl.arange(0, WIDTH)
    return channel, sample, within(channel, sample, sizes)


@triton.jit
def within(channel: tl.tensor, sample: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return (channel < sizes[0])[:, None] & (sample < sizes[1])[None, :]


@triton.jit
def offsets(
    channel: tl.tensor, sample: tl.tensor, sizes: tl.tuple, steps: tl.tuple, ALIGN: tl.constexpr
) -> tl.tensor:
    positions = tl.cast(sizes[2], sample.dtype) * ALIGN  # The product may need 64 bits, as the samples do.
    image, position = (sample // positions).to(tl.int64), (sample % positions).to(tl.int64)
    return (channel * steps[1] * ALIGN)[:, None] + (image * steps[0] * ALIGN + position * steps[2])[None, :]


@triton.jit
def per_channel(vector: tl.tensor, channel: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """A vector's values as a column. Channels past the end get 1, which is safe to divide by."""
    return tl.load(vector + channel, channel < sizes[0], 1.0).to(tl.float32)[:, None]
