"""The update that `Coefficients` describes, over every tensor in a table."""

import triton
import triton.language as tl

from impl.optim import state
from impl.optim.kernels.tables import (
    ALIGNMENT,
    CHUNK,
    COLUMNS,
    EXTRA,
    FIRST,
    GRAD,
    PARAM,
    SECOND,
    SIZE,
    START,
    WHOLE,
)

PIECE = tl.constexpr(512)
LEAST_SCALE = tl.constexpr(state.LEAST_SCALE)
FP16_MAX = tl.constexpr(state.FP16_MAX)
FP16_LEAST = tl.constexpr(state.FP16_LEAST)


@triton.jit
def _pointers(cell: tl.tensor, offsets: tl.tensor, DTYPE: tl.constexpr, VECTORS: tl.constexpr) -> tl.tensor:
    start = tl.load(cell).to(tl.pointer_type(DTYPE))
    if VECTORS:
        start = tl.multiple_of(start, ALIGNMENT)
    return start + offsets


@triton.jit
def _scale(peak: tl.tensor) -> tl.tensor:
    return peak / FP16_MAX + LEAST_SCALE


@triton.jit
def _update(
    row: tl.tensor,
    peaks: tl.tensor,
    offsets: tl.tensor,
    scalars: tl.tuple,
    PARAM_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    COUPLED: tl.constexpr,
    ADAPTIVE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    FP16_STATS: tl.constexpr,
    MEASURE: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    sign, l2, beta1, rate1, beta2, rate2, shrink, size, eps = scalars
    MOMENT_TYPE: tl.constexpr = tl.float16 if FP16_STATS else tl.float32
    mask = tl.full([CHUNK], 1, tl.int1) if VECTORS else offsets < tl.load(row + SIZE)
    weights = _pointers(row + PARAM, offsets, PARAM_TYPE, VECTORS)
    grads = _pointers(row + GRAD, offsets, GRAD_TYPE, VECTORS)
    firsts = _pointers(row + FIRST, offsets, MOMENT_TYPE, VECTORS)
    seconds = _pointers(row + SECOND, offsets, MOMENT_TYPE, VECTORS)

    w = tl.load(weights, mask, other=0.0).to(tl.float32)
    g = tl.load(grads, mask, other=0.0).to(tl.float32) * sign
    m = tl.load(firsts, mask, other=0.0).to(tl.float32)
    v = tl.load(seconds, mask, other=0.0).to(tl.float32)
    if FP16_STATS:
        scales = _pointers(row + EXTRA, 0, tl.float32, False)
        m *= tl.load(scales)
        v *= tl.load(scales + 1)
    if COUPLED:
        g += l2 * w
    m = beta1 * m + rate1 * g
    v = beta2 * v + rate2 * g * g

    if MEASURE:
        tl.atomic_max(peaks, tl.max(tl.abs(m), 0), sem="relaxed")
        tl.atomic_max(peaks + 1, tl.max(v, 0), sem="relaxed")
    else:
        divisor = v
        if AMSGRAD:
            maxima = _pointers(row + EXTRA, offsets, tl.float32, VECTORS)
            divisor = tl.maximum(tl.load(maxima, mask, other=0.0), v)
            tl.store(maxima, divisor, mask)
        direction = tl.div_rn(m, tl.sqrt_rn(divisor) + eps) if ADAPTIVE else m
        tl.store(weights, (shrink * w - size * direction).to(PARAM_TYPE), mask)
        if FP16_STATS:
            m = m / _scale(tl.load(peaks))
            # Were it rounded to zero while m is not, a later step would divide m by eps alone.
            v = tl.where(v > 0, tl.maximum(v / _scale(tl.load(peaks + 1)), FP16_LEAST), v)
        tl.store(firsts, m.to(MOMENT_TYPE), mask)
        tl.store(seconds, v.to(MOMENT_TYPE), mask)


@triton.jit
def adam_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    peaks: tl.tensor,
    sign: tl.tensor,
    l2: tl.tensor,
    beta1: tl.tensor,
    rate1: tl.tensor,
    beta2: tl.tensor,
    rate2: tl.tensor,
    shrink: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    PARAM_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    COUPLED: tl.constexpr,
    ADAPTIVE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    FP16_STATS: tl.constexpr,
    MEASURE: tl.constexpr,
) -> None:
    """Reads w, g, m and v once and writes w, m and v once: 7 passes, and 2 more for AMSGrad's maximum.

    A rate is 1 - beta, taken before beta is rounded to float32. fp16 statistics need a tensor's largest new
    moments before any can be stored: a launch with MEASURE reads g, m and v and leaves those in `peaks`.
    """
    owner = tl.load(owners + tl.program_id(0))
    row = rows + owner * COLUMNS
    chunk = tl.program_id(0) - tl.load(row + START)
    if FP16_STATS:
        peaks += 2 * owner
    scalars = (sign, l2, beta1, rate1, beta2, rate2, shrink, size, eps)
    if chunk < tl.load(row + WHOLE):
        _update(
            row, peaks, chunk * CHUNK + tl.arange(0, CHUNK), scalars,
            PARAM_TYPE, GRAD_TYPE, COUPLED, ADAPTIVE, AMSGRAD, FP16_STATS, MEASURE, VECTORS=True,
        )  # fmt: skip
    else:
        # In pieces, or this rare branch would set the whole kernel's register count.
        for piece in range(0, CHUNK, PIECE):
            start = chunk * CHUNK + piece
            if start < tl.load(row + SIZE):
                _update(
                    row, peaks, start + tl.arange(0, PIECE), scalars,
                    PARAM_TYPE, GRAD_TYPE, COUPLED, ADAPTIVE, AMSGRAD, FP16_STATS, MEASURE, VECTORS=False,
                )  # fmt: skip


@triton.jit
def keep_scales_kernel(rows: tl.tensor, peaks: tl.tensor) -> None:
    """Replaces each tensor's two scales, once no program of the update can still need the old ones."""
    owner, both = tl.program_id(0), tl.arange(0, 2)
    scales = _pointers(rows + owner * COLUMNS + EXTRA, both, tl.float32, False)
    tl.store(scales, _scale(tl.load(peaks + 2 * owner + both)))
