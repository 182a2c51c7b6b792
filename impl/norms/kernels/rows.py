"""RMSNorm and LayerNorm. `FORM` is "llama", "gemma" or "layer".

A row that fits in registers is read once in each direction, so a training step moves the tensor 5 times.
A wider one is cut into chunks, and each direction first makes a pass for the rows' sums.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.kernels.launching import ceil_div, dense, launch, multiprocessors, power_of_two, shared_memory
from impl.norms.kernels.moments import mean_var

# The widest row that stays in registers.
WIDEST = 16384
CHUNK = 4096
# A program takes several narrow rows, up to this many elements.
NARROW = 1024
# The elements whose backward pass fits in one multiprocessor's registers.
RESIDENT = 8192


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, form: str
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """The result, x + residual, and each row's mean and 1 / sqrt(var + eps)."""
    width, rows = x.shape[-1], x.numel() // x.shape[-1]
    y, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
    height, block = _tile(width)
    if width <= block:
        rstds = x.new_empty(rows, dtype=torch.float32)
        means = torch.empty_like(rstds) if form == "layer" else None
    else:
        x, residual = x if residual is None else torch.add(x, residual, out=total), None
        mean, var = mean_var(x.reshape(1, rows, width))
        means = mean if form == "layer" else None
        rstds = ((var if form == "layer" else var + mean * mean) + eps).rsqrt()
    launch(
        forward_kernel,
        ceil_div(rows, height) * ceil_div(width, block),
        *_matrix(x),
        *_matrix(residual),
        dense(weight),
        dense(bias),
        y,
        total,
        means,
        rstds,
        rows,
        width,
        float(eps),
        FORM=form,
        WHOLE=width <= block,
        HEIGHT=height,
        BLOCK=block,
        num_warps=_warps(height * block, form),
    )
    return y, total, means, rstds


def backward(
    x: Tensor,
    dy: Tensor,
    dtotal: Tensor | None,
    weight: Tensor | None,
    means: Tensor | None,
    rstds: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    form: str,
) -> Tensor:
    """Returns dx, and fills `dweight` and `dbias`."""
    width, rows = x.shape[-1], len(rstds)
    height, block = _tile(width)
    block = min(block, RESIDENT)
    chunks = ceil_div(width, block)
    inputs = (*_matrix(x), *_matrix(dy), dense(weight), means, rstds)
    sums = None
    if width > WIDEST:
        sums = rstds.new_empty((rows, chunks, 2))
        launch(chunk_sums_kernel, rows * chunks, *inputs, sums, rows, width, FORM=form, BLOCK=block)
        sums = sums.sum(1)

    resident = max(RESIDENT // (height * block), 1)
    teams = min(ceil_div(rows, height), ceil_div(resident * multiprocessors(x.device), chunks))
    partials = [None if out is None else rstds.new_empty((teams, width)) for out in (dweight, dbias)]
    halves = chunks > 1 and sums is None
    # Rows are fetched ahead into shared memory. The rest of it is left for the reductions.
    fetched = [x, dy] * (1 + halves) + [dtotal]
    stage = height * block * sum(tensor.element_size() for tensor in fetched if tensor is not None)
    ahead = shared_memory(x.device) * 7 // 8 // (resident * stage)
    dx = x.new_empty(x.shape)
    launch(
        backward_kernel,
        teams * chunks,
        *inputs,
        *_matrix(dtotal),
        sums,
        dx,
        *partials,
        rows,
        width,
        FORM=form,
        HEIGHT=height,
        BLOCK=block,
        STAGES=1 + min(ahead, 3),
        HALVES=halves,
        num_warps=_warps(height * block, form),
    )
    if outputs := [out for out in (dweight, dbias) if out is not None]:
        first = next(partial for partial in partials if partial is not None)
        second = (partials[1], dbias) if len(outputs) == 2 else (None, None)
        arguments = (first, outputs[0], *second, teams, width)
        launch(column_sums_kernel, ceil_div(width, 16), *arguments, HEIGHT=256, BLOCK=16, num_warps=8)
    return dx


def _tile(width: int) -> tuple[int, int]:
    """The rows and columns that a program holds."""
    block = max(power_of_two(width), 64) if width <= WIDEST else CHUNK
    return max(NARROW // block, 1), block


def _warps(elements: int, form: str) -> int:
    """LayerNorm takes twice the sums of RMSNorm, and each costs less among fewer warps."""
    return min(elements // 512, 8 if form == "layer" else 16)


def _matrix(x: Tensor | None) -> tuple[Any, tuple[int, ...]]:
    """`x` as rows, and their strides. It is copied only if its leading dimensions do not merge."""
    if x is None:
        return None, (0, 0)
    x = x.reshape(-1, x.shape[-1])
    return x, x.stride()


@triton.jit
def fetch(x: tl.tensor, steps: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + row * steps[0] + column * steps[1], inside, 0.0).to(tl.float32)


@triton.jit
def scales(weight: tl.tensor, column: tl.tensor, width: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    scale = tl.full(column.shape, 1.0, tl.float32)
    if weight is not None:
        scale = tl.load(weight + column, column < width, 0.0).to(tl.float32)
        if FORM == "gemma":
            scale += 1
    return scale


@triton.jit
def normalised(
    values: tl.tensor, means: tl.tensor, rstds: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The values under their rows' saved statistics, and 1 / sqrt(var + eps)."""
    if means is not None:
        values -= tl.load(means + row, row < rows, 0.0)
    rstd = tl.load(rstds + row, row < rows, 0.0)
    return values * rstd, rstd


@triton.jit
def forward_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    residual: tl.tensor,
    residual_steps: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    FORM: tl.constexpr,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y = (x - mean) / sqrt(var + eps) * weight + bias, where RMSNorm's mean is 0. Reads x and writes y once.

    The variance is a second pass over the registers, so a large mean does not cancel in it.
    """
    program = tl.program_id(0).to(tl.int64)
    chunks = 1 if WHOLE else tl.cdiv(width, BLOCK)
    row = (program // chunks * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    column = (program % chunks * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows) & (column < width)
    values = fetch(x, x_steps, row, column, inside)
    if residual is not None:
        # The rounded sum is what the backward pass and the next layer see.
        rounded = (values + fetch(residual, residual_steps, row, column, inside)).to(y.dtype.element_ty)
        tl.store(total + row * width + column, rounded, inside)
        values = rounded.to(tl.float32)
    if WHOLE:
        count = tl.cast(width, tl.float32)
        if FORM == "layer":
            # Triton's `/` is approximate, and the mean of a constant row must be that constant.
            mean = tl.div_rn(tl.sum(values, 1, keep_dims=True), count)
            tl.store(means + row, mean, row < rows)
            values = tl.where(inside, values - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / count + eps)
        tl.store(rstds + row, rstd, row < rows)
        values *= rstd
    else:
        values, rstd = normalised(values, means, rstds, row, rows)
    if FORM == "llama":
        values = values.to(y.dtype.element_ty).to(tl.float32)
    values *= scales(weight, column, width, FORM)
    if bias is not None:
        values += tl.load(bias + column, column < width, 0.0).to(tl.float32)
    tl.store(y + row * width + column, values, inside)


@triton.jit
def chunk_sums_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    dy: tl.tensor,
    dy_steps: tl.tuple,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """sum(h xhat) and sum(h) over one chunk of a wide row, with h = dy weight. Reads x and dy once."""
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(width, BLOCK)
    column = program % tl.cdiv(width, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    xhat, _ = normalised(fetch(x, x_steps, row, column, column < width), means, rstds, row, rows)
    h = fetch(dy, dy_steps, row, column, column < width) * scales(weight, column, width, FORM)
    tl.store(sums + program * 2, tl.sum(h * xhat))
    tl.store(sums + program * 2 + 1, tl.sum(h))


@triton.jit
def backward_kernel(
    x: tl.tensor,
    x_steps: tl.tuple,
    dy: tl.tensor,
    dy_steps: tl.tuple,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    dtotal: tl.tensor,
    dtotal_steps: tl.tuple,
    sums: tl.tensor,
    dx: tl.tensor,
    dweights: tl.tensor,
    dbiases: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    FORM: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    """dx = (h - xhat mean(h xhat) - mean(h)) rstd, with h = dy weight. Reads x and dy and writes dx once.

    RMSNorm has no mean(h). A program stays for many rows and keeps their sum(dy xhat) and sum(dy) in
    float32 registers, so these cost one row of writes for each program. A row too wide for that
    is cut in `HALVES`. Each program then also reads the other half, for the row's sums; the two do so at the
    same time, so that one of the reads comes from L2.
    """
    program = tl.program_id(0).to(tl.int64)
    chunks = 1 + HALVES if sums is None else tl.cdiv(width, BLOCK)
    team = program // chunks
    column = (program % chunks * BLOCK + tl.arange(0, BLOCK))[None, :]
    count = tl.cast(width, tl.float32)
    dweight = tl.zeros((HEIGHT, BLOCK), tl.float32)
    dbias = tl.zeros((HEIGHT, BLOCK), tl.float32)
    scale = scales(weight, column, width, FORM)
    if HALVES:
        other = ((1 - program % 2) * BLOCK + tl.arange(0, BLOCK))[None, :]
        other_scale = scales(weight, other, width, FORM)
    for tile in tl.range(team, tl.cdiv(rows, HEIGHT), tl.num_programs(0) // chunks, num_stages=STAGES):
        row = (tile * HEIGHT + tl.arange(0, HEIGHT))[:, None]
        inside = (row < rows) & (column < width)
        along, level = 0.0, 0.0
        if HALVES:
            beside = (row < rows) & (other < width)
            xhat, rstd = normalised(fetch(x, x_steps, row, other, beside), means, rstds, row, rows)
            h = fetch(dy, dy_steps, row, other, beside) * other_scale
            along, level = h * xhat, h
        xhat, rstd = normalised(fetch(x, x_steps, row, column, inside), means, rstds, row, rows)
        gradients = fetch(dy, dy_steps, row, column, inside)
        dweight += gradients * xhat
        dbias += gradients
        h = gradients * scale
        if sums is not None:
            along = tl.load(sums + row * 2, row < rows, 0.0)
            level = tl.load(sums + row * 2 + 1, row < rows, 0.0)
        elif FORM == "layer":
            # Every reduction stops all warps, so the two sums of both halves share one.
            along, level = tl.split(tl.sum(tl.join(along + h * xhat, level + h), 1, keep_dims=True))
        else:
            along = tl.sum(along + h * xhat, 1, keep_dims=True)
        if FORM == "layer":
            h -= level / count
        result = (h - xhat * (along / count)) * rstd
        if dtotal is not None:
            result += fetch(dtotal, dtotal_steps, row, column, inside)
        tl.store(dx + row * width + column, result, inside)
    if dweights is not None:
        tl.store(dweights + team * width + column, tl.sum(dweight, 0, keep_dims=True), column < width)
    if dbiases is not None:
        tl.store(dbiases + team * width + column, tl.sum(dbias, 0, keep_dims=True), column < width)


@triton.jit
def column_sums_kernel(
    first: tl.tensor,
    first_out: tl.tensor,
    second: tl.tensor,
    second_out: tl.tensor,
    teams: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the programs' rows of one or two parameters' gradients, and rounds each sum once."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first_sums = tl.zeros((HEIGHT, BLOCK), tl.float32)
    second_sums = tl.zeros((HEIGHT, BLOCK), tl.float32)
    for start in range(0, teams, HEIGHT):
        team = (start + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        inside = (team < teams) & (column < width)[None, :]
        first_sums += tl.load(first + team * width + column[None, :], inside, 0.0)
        if second is not None:
            second_sums += tl.load(second + team * width + column[None, :], inside, 0.0)
    tl.store(first_out + column, tl.sum(first_sums, 0), column < width)
    if second is not None:
        tl.store(second_out + column, tl.sum(second_sums, 0), column < width)
