"""RMSNorm and LayerNorm. `FORM` is "llama", "gemma" or "layer".

A row that fits in registers is read once in each direction, so a training step moves the tensor 5 times.
A wider one is cut into parts, and each direction first makes a pass for the rows' sums.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.norms.kernels import columns, row_plans
from impl.norms.kernels.launching import ceil_div, launch, multiprocessors, shared_memory
from impl.norms.kernels.moments import mean_var
from impl.norms.kernels.pieces import (
    PERIOD,
    added,
    anchor_of,
    load_parameter,
    load_row,
    multiplied,
    paired_row_sums,
    row_pieces,
    row_sums,
    rows_of,
    store_row,
)
from impl.norms.kernels.row_plans import WIDEST, Plan

# The rows that a program of the backward pass fetches ahead.
MOST_AHEAD = 3


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, form: str
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """The result, x + residual, and each row's mean and 1 / sqrt(var + eps)."""
    width, rows = x.shape[-1], x.numel() // x.shape[-1]
    y = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    plan = row_plans.forward_plan(width, form, x.element_size())
    if plan.parts == 1:
        rstds = x.new_empty(rows, dtype=torch.float32)
        means = torch.empty_like(rstds) if form == "layer" else None
    else:
        if residual is not None:
            x, residual = torch.add(x, residual, out=total), None
        mean, var = mean_var(x.reshape(1, rows, width))
        means = mean if form == "layer" else None
        mean_square = var if form == "layer" else var + mean * mean
        rstds = (mean_square + eps).rsqrt()
    launch(
        forward_kernel,
        ceil_div(rows, plan.height) * plan.parts,
        *_matrix(x, plan),
        *_matrix(residual, plan),
        _parameter(weight, plan),
        _parameter(bias, plan),
        y,
        total,
        means,
        rstds,
        rows,
        width,
        float(eps),
        FORM=form,
        WHOLE=plan.parts == 1,
        HEIGHT=plan.height,
        **plan.constants,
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
    plan = row_plans.backward_plan(width)
    inputs = (*_matrix(x, plan), *_matrix(dy, plan), _parameter(weight, plan), means, rstds)
    sums = None
    if width > WIDEST:
        sums = rstds.new_empty((rows, plan.parts, 2))
        launch(part_sums_kernel, rows * plan.parts, *inputs, sums, rows, width, FORM=form, **plan.constants)
        sums = sums.sum(1)

    teams = _teams(plan, rows, x.device)
    dweights = None if dweight is None else rstds.new_empty((teams, width))
    dbiases = None if dbias is None else rstds.new_empty((teams, width))
    halves = plan.parts > 1 and sums is None
    fetched = [x, dy, dtotal]
    if halves:
        fetched += [x, dy]
    dx = x.new_empty(x.shape)
    launch(
        backward_kernel,
        teams * plan.parts,
        *inputs,
        *_matrix(dtotal, plan),
        sums,
        dx,
        dweights,
        dbiases,
        rows,
        width,
        FORM=form,
        HEIGHT=plan.height,
        STAGES=_stages(plan, fetched, x.device),
        HALVES=halves,
        **plan.constants,
    )
    columns.add_up((dweights, dweight), (dbiases, dbias))
    return dx


def _teams(plan: Plan, rows: int, device: torch.device) -> int:
    """A team is the programs that share a row. As many start as the GPU can hold at once."""
    teams = max(plan.resident * multiprocessors(device) // plan.parts, 1)
    if plan.ragged:
        # A team keeps its columns' sums, so all of its rows must be aligned alike.
        teams = max(teams // PERIOD.value, 1) * PERIOD.value
    return min(teams, ceil_div(rows, plan.height))


def _stages(plan: Plan, fetched: list[Tensor | None], device: torch.device) -> int:
    """Rows are fetched ahead into shared memory. An eighth of it is left for the reductions."""
    stage = plan.elements * sum(tensor.element_size() for tensor in fetched if tensor is not None)
    ahead = shared_memory(device) * 7 // 8 // (plan.resident * stage)
    return 1 + min(ahead, MOST_AHEAD)


def _matrix(x: Tensor | None, plan: Plan) -> tuple[Any, tuple[int, ...]]:
    """`x` as rows, and their strides. It is copied only if the kernels cannot read it where it lies."""
    if x is None:
        return None, (0, 0)
    x = x.reshape(-1, x.shape[-1])
    if not plan.ragged:
        return x, x.stride()
    # The edges are read as 32-bit words, which must be aligned.
    if not x.is_contiguous() or x.storage_offset() * x.element_size() % 4:
        x = x.clone(memory_format=torch.contiguous_format)
    return x, (x.shape[1], 1)


def _parameter(vector: Tensor | None, plan: Plan) -> Tensor | None:
    if vector is None:
        return None
    if plan.ragged:
        vector = vector.expand(PERIOD.value, -1)
    return vector.contiguous()


@triton.jit
def scales(weight: tl.tensor, piece: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    scale = tl.full(piece[0].shape, 1.0, tl.float32)
    if weight is not None:
        scale = load_parameter(weight, piece)
        if FORM == "gemma":
            scale += 1
    return scale


@triton.jit
def saved_statistics(
    means: tl.tensor, rstds: tl.tensor, row: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    mean = 0.0
    if means is not None:
        mean = tl.load(means + row, real, 0.0)
    return mean, tl.load(rstds + row, real, 0.0)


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
    PIECES: tl.constexpr,
    FULL: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """y = (x - mean) / sqrt(var + eps) * weight + bias, where RMSNorm's mean is 0. Reads x and writes y once.

    The variance is a second pass over the registers, so a large mean does not cancel in it.
    """
    if WHOLE:
        parts = 1
        program = tl.program_id(0)
    else:
        parts = tl.cdiv(width, PIECES * BLOCK)
        program = tl.program_id(0).to(tl.int64)
    tile = program // parts
    row = rows_of(tile, HEIGHT)
    anchor = anchor_of(row, RAGGED)
    real = row < rows if HEIGHT > 1 else True
    pieces = row_pieces(tile, program % parts, parts, width, PIECES, FULL, BLOCK, RAGGED)
    values = load_row(x, x_steps, anchor, real, rows, pieces)
    if residual is not None:
        values = added(values, load_row(residual, residual_steps, anchor, real, rows, pieces))
        # The rounded sum is what the backward pass and the next layer see.
        values = [each.to(y.dtype.element_ty).to(tl.float32) for each in values]
        store_row(total, width, anchor, real, pieces, values)

    count = tl.cast(width, tl.float32)
    if not WHOLE:
        mean, rstd = saved_statistics(means, rstds, row, real)
    elif FORM == "layer":
        # Triton's `/` is approximate, and the mean of a constant row must be that constant.
        mean = tl.div_rn(row_sums(values), count)
        tl.store(means + row, mean, real)
    if FORM == "layer":
        centred: tl.tuple = ()
        for index in tl.static_range(len(pieces)):
            _, inside = pieces[index]
            centred += (tl.where(inside, values[index] - mean, 0.0),)
        values = centred
    if WHOLE:
        rstd = tl.rsqrt(row_sums(multiplied(values, values)) / count + eps)
        tl.store(rstds + row, rstd, real)

    results = [each * rstd for each in values]
    if FORM == "llama":
        results = [each.to(y.dtype.element_ty).to(tl.float32) for each in results]
    results = multiplied(results, [scales(weight, piece, FORM) for piece in pieces])
    if bias is not None:
        results = added(results, [load_parameter(bias, piece) for piece in pieces])
    store_row(y, width, anchor, real, pieces, results)


@triton.jit
def part_sums_kernel(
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
    PIECES: tl.constexpr,
    FULL: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """sum(h xhat) and sum(h) over one part of a wide row, with h = dy weight. Reads x and dy once."""
    program = tl.program_id(0).to(tl.int64)
    parts = tl.cdiv(width, PIECES * BLOCK)
    row = program // parts
    anchor, real = anchor_of(row, RAGGED), row < rows
    pieces = row_pieces(row, program % parts, parts, width, PIECES, FULL, BLOCK, RAGGED)
    mean, rstd = saved_statistics(means, rstds, row, real)
    values = load_row(x, x_steps, anchor, real, rows, pieces)
    gradients = load_row(dy, dy_steps, anchor, real, rows, pieces)
    xhat = [(each - mean) * rstd for each in values]
    h = multiplied(gradients, [scales(weight, piece, FORM) for piece in pieces])
    along, level = paired_row_sums(multiplied(h, xhat), h)
    tl.store(sums + program * 2, along)
    tl.store(sums + program * 2 + 1, level)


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
    STAGES: tl.constexpr,
    HALVES: tl.constexpr,
    PIECES: tl.constexpr,
    FULL: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """dx = (h - xhat mean(h xhat) - mean(h)) rstd, with h = dy weight. Reads x and dy and writes dx once.

    RMSNorm has no mean(h). A program stays for many rows and keeps their sum(dy xhat) and sum(dy) in
    float32 registers, so these cost one row of writes for each program. A row too wide for that
    is cut in `HALVES`. Each program then also reads the other half, for the row's sums; the two do so at the
    same time, so that one of the reads comes from L2.
    """
    if sums is None:
        parts = 1 + HALVES
        program = tl.program_id(0)
    else:
        parts = tl.cdiv(width, PIECES * BLOCK)
        program = tl.program_id(0).to(tl.int64)
    team, part = program // parts, program % parts
    teams = tl.num_programs(0) // parts
    count = tl.cast(width, tl.float32)
    first = rows_of(team, HEIGHT)
    pieces = row_pieces(team, part, parts, width, PIECES, FULL, BLOCK, RAGGED)
    weights = [scales(weight, piece, FORM) for piece in pieces]
    if HALVES:
        others = row_pieces(team, 1 - part, parts, width, PIECES, FULL, BLOCK, RAGGED)
        other_weights = [scales(weight, piece, FORM) for piece in others]
    dweight = [tl.zeros((first + piece[0]).shape, tl.float32) for piece in pieces]
    dbias = dweight

    for tile in tl.range(team, tl.cdiv(rows, HEIGHT), teams, num_stages=STAGES):
        row = rows_of(tile, HEIGHT)
        anchor = anchor_of(row, RAGGED)
        real = row < rows if HEIGHT > 1 else True
        mean, rstd = saved_statistics(means, rstds, row, real)
        along_terms: tl.tuple = ()
        level_terms: tl.tuple = ()
        if HALVES:
            values = load_row(x, x_steps, anchor, real, rows, others)
            gradients = load_row(dy, dy_steps, anchor, real, rows, others)
            h = multiplied(gradients, other_weights)
            along_terms += multiplied(h, [(each - mean) * rstd for each in values])
            level_terms += h
        values = load_row(x, x_steps, anchor, real, rows, pieces)
        gradients = load_row(dy, dy_steps, anchor, real, rows, pieces)
        xhat = [(each - mean) * rstd for each in values]
        dweight = added(dweight, multiplied(gradients, xhat))
        dbias = added(dbias, gradients)
        h = multiplied(gradients, weights)
        along_terms += multiplied(h, xhat)
        level_terms += h

        if sums is not None:
            along = tl.load(sums + row * 2, real, 0.0)
            level = tl.load(sums + row * 2 + 1, real, 0.0)
        elif FORM == "layer":
            along, level = paired_row_sums(along_terms, level_terms)
        else:
            along = row_sums(along_terms)
        if FORM == "layer":
            h = [each - level / count for each in h]
        results = [each * rstd for each in added(h, [each * (-along / count) for each in xhat])]
        if dtotal is not None:
            results = added(results, load_row(dtotal, dtotal_steps, anchor, real, rows, pieces))
        store_row(dx, width, anchor, real, pieces, results)

    if HEIGHT > 1:
        dweight = [tl.sum(each, 0) for each in dweight]
        dbias = [tl.sum(each, 0) for each in dbias]
    team_anchor = anchor_of(team.to(tl.int64), RAGGED)
    if dweights is not None:
        store_row(dweights, width, team_anchor, True, pieces, dweight)
    if dbiases is not None:
        store_row(dbiases, width, team_anchor, True, pieces, dbias)
