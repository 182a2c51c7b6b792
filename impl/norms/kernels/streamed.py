"""In-Place ABN's training step where one program streams a channel twice, the second time out of L2.

That makes 2 launches, and as few as 5 passes over memory. A step of a program takes as many whole images as
fit its tile, so the addresses of one step are those of the last plus a constant.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.activation import Activation, saturation
from impl.norms.kernels import channels as held
from impl.norms.kernels.abn import store_activated
from impl.norms.kernels.activations import undone
from impl.norms.kernels.launching import dense, launch, multiprocessors
from impl.norms.kernels.moments import move_towards
from impl.norms.kernels.tiles import planes

# Larger channels do not stay in L2 between the two readings.
MOST_SAMPLES = 65536
STAGES = 3


def fit(x: Tensor) -> bool:
    """Whether these kernels are faster than both the tiled ones and those that hold a channel."""
    batch, channels, positions = planes(x)
    samples = batch * positions
    # Half precision takes as many registers as float32, for half the bytes in flight.
    fewest = held.MOST_SAMPLES if x.dtype == torch.float32 else held.MOST_SAMPLES // 2
    if not (x.is_contiguous() and fewest < samples <= MOST_SAMPLES):
        return False
    width, _ = _program_size(samples)
    fills_tiles = width // positions * positions >= 0.75 * width
    fills_gpu = channels >= 2 * multiprocessors(x.device)
    return fills_tiles and fills_gpu and positions % 4 == 0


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
    sizes, constants = _geometry(x)
    launch(
        forward_kernel,
        x.shape[1],
        x,
        dense(weight),
        dense(bias),
        var,
        *(running or (None, None)),
        tuple(average.stride(0) for average in running) if running else (0, 0),
        sizes,
        float(momentum),
        float(eps),
        float(activation.param),
        ACTIVATION=activation.name,
        **constants,
    )
    torch.autograd.graph.increment_version([x, *(running or ())])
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
    dx, dweight, dbias = torch.empty_like(z), torch.empty_like(var), torch.empty_like(var)
    sizes, constants = _geometry(z)
    launch(
        backward_kernel,
        z.shape[1],
        z,
        dz.contiguous(),
        dx,
        var,
        dense(weight),
        dense(bias),
        dweight,
        dbias,
        sizes,
        float(eps),
        float(activation.param),
        saturation(z.dtype),
        ACTIVATION=activation.name,
        **constants,
    )
    return dx, dweight, dbias


def _program_size(samples: int) -> tuple[int, int]:
    """The samples in a step, and the warps. Large channels get large programs, so that few compete for L2."""
    if samples <= held.MOST_SAMPLES:
        return 1024, 2
    return 4096, 16


def _geometry(x: Tensor) -> tuple[tuple[int, int, int], dict[str, Any]]:
    batch, channels, positions = planes(x)
    width, warps = _program_size(batch * positions)
    # Triton only notices multiples of 16, so the kernel gets the image's size as a product.
    align = math.gcd(8, positions)
    constants = {"WIDTH": width, "ALIGN": align, "STAGES": STAGES, "num_warps": warps}
    return (batch, channels, positions // align), constants


@triton.jit
def first_step(sizes: tl.tuple, WIDTH: tl.constexpr, ALIGN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The offsets of this program's first step, the distance between steps, and their number."""
    positions = sizes[2] * ALIGN
    images = WIDTH // positions
    image_stride = tl.cast(sizes[1], tl.int64) * positions
    lane = tl.arange(0, WIDTH)
    offsets = tl.program_id(0).to(tl.int64) * positions + lane // positions * image_stride + lane % positions
    return offsets, images * image_stride, tl.cdiv(sizes[0], images)


@triton.jit
def samples_in(step: tl.tensor, sizes: tl.tuple, WIDTH: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    positions = sizes[2] * ALIGN
    images = WIDTH // positions
    return tl.minimum(sizes[0] - step * images, images) * positions


@triton.jit
def own_affine(weight: tl.tensor, bias: tl.tensor, eps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """g and the bias of this program's channel."""
    gain, shift = 1.0, 0.0
    if weight is not None:
        gain = tl.abs(tl.load(weight + tl.program_id(0)).to(tl.float32)) + eps
    if bias is not None:
        shift = tl.load(bias + tl.program_id(0)).to(tl.float32)
    return gain, shift


@triton.jit
def forward_kernel(
    x: tl.tensor,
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
    STAGES: tl.constexpr,
) -> None:
    """The statistics, and x = activation((x - mean) g / sqrt(var + eps) + bias). Reads x twice, writes once.

    Sums are taken about the mean of the first step, so a large common offset cancels before it is squared.
    """
    channel, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    offsets, stride, steps = first_step(sizes, WIDTH, ALIGN)
    gain, shift = own_affine(weight, bias, eps)
    first_count = samples_in(0, sizes, WIDTH, ALIGN)
    values = tl.load(x + offsets, lane < first_count, 0.0).to(tl.float32)
    pivot = tl.div_rn(tl.sum(values), first_count.to(tl.float32))
    sums = tl.where(lane < first_count, values - pivot, 0.0)
    squares = sums * sums
    for step in tl.range(1, steps, num_stages=STAGES):
        inside = lane < samples_in(step, sizes, WIDTH, ALIGN)
        values = tl.load(x + offsets + step * stride, inside, 0.0).to(tl.float32)
        deviations = tl.where(inside, values - pivot, 0.0)
        sums += deviations
        squares += deviations * deviations
    total, total_squares = tl.split(tl.sum(tl.join(sums, squares), 0))
    count = tl.cast(sizes[0] * sizes[2] * ALIGN, tl.float32)
    mean = pivot + total / count
    var = (total_squares - total * (total / count)) / count
    var = tl.where(var < 0, 0.0, var)

    scale = gain * tl.rsqrt(var + eps)
    # Backwards, since the end of the channel is the most likely to be cached still.
    for done in tl.range(steps, num_stages=STAGES):
        inside = lane < samples_in(steps - 1 - done, sizes, WIDTH, ALIGN)
        addresses = x + offsets + (steps - 1 - done) * stride
        values = tl.load(addresses, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        store_activated(addresses, (values - mean) * scale + shift, inside, param, ACTIVATION)
    tl.store(variances + channel, var)
    if running_mean is not None:
        move_towards(running_mean + channel * running_steps[0], mean, momentum, True)
        move_towards(running_var + channel * running_steps[1], var * (count / (count - 1)), momentum, True)


@triton.jit
def backward_kernel(
    z: tl.tensor,
    dz: tl.tensor,
    dx: tl.tensor,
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
    STAGES: tl.constexpr,
) -> None:
    """dx = (du - edz / m - y eydz / m) g / sqrt(var + eps), with its sums. Reads z and dz twice."""
    channel, lane = tl.program_id(0), tl.arange(0, WIDTH)
    offsets, stride, steps = first_step(sizes, WIDTH, ALIGN)
    gain, shift = own_affine(weight, bias, eps)
    scale = gain * tl.rsqrt(tl.load(var + channel) + eps)
    sums = tl.zeros((WIDTH,), tl.float32)
    products = tl.zeros((WIDTH,), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        inside = lane < samples_in(step, sizes, WIDTH, ALIGN)
        here = offsets + step * stride
        values = tl.load(z + here, inside, 0.0).to(tl.float32)
        gradients = tl.load(dz + here, inside, 0.0).to(tl.float32)
        u, du = undone(values, gradients, param, saturated, ACTIVATION)
        sums += du
        products += (u - shift) * du
    edz, eydz = tl.split(tl.sum(tl.join(sums, products), 0))
    eydz /= gain

    count = tl.cast(sizes[0] * sizes[2] * ALIGN, tl.float32)
    level, slope = edz / count, eydz / (count * gain)
    for done in tl.range(steps, num_stages=STAGES):
        inside = lane < samples_in(steps - 1 - done, sizes, WIDTH, ALIGN)
        here = offsets + (steps - 1 - done) * stride
        values = tl.load(z + here, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        gradients = tl.load(dz + here, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        u, du = undone(values, gradients, param, saturated, ACTIVATION)
        tl.store(dx + here, (du - level - (u - shift) * slope) * scale, inside, eviction_policy="evict_first")
    if weight is not None:
        eydz = tl.where(tl.load(weight + channel) < 0, -eydz, eydz)
    tl.store(dweight + channel, eydz)
    tl.store(dbias + channel, edz)
