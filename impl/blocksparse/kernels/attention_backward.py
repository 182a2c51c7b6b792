"""The backward pass of fused attention, after Dao's FlashAttention-2 (2023).

With p = softmax(scores), dp = dout v^T and delta = sum(out dout) for each query, the gradient of the scores
is ds = p (dp - delta). One kernel walks the pattern by query and the other by key, and each makes p anew.
That costs seven products where five would do, but every gradient has one writer and nothing is atomic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse import schedule
from impl.blocksparse.attention import Scoring
from impl.blocksparse.kernels.attention_launch import Launcher, Stages
from impl.blocksparse.kernels.attention_scores import (
    LOG2_E,
    adjusted,
    dot,
    load_tile,
    own_task,
    score_offsets,
    store_tile,
    visit,
)

QUERY_STAGES = Stages(narrow=3, wide=2)
KEY_STAGES = Stages(narrow=5, wide=2)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scoring: Scoring,
    out: Tensor,
    statistics: Tensor,
    dout: Tensor,
    dbias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv, and writes the visible blocks of `dbias`."""
    launcher = Launcher(q, k, v, mask, bias, scoring)
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    deltas = statistics.new_empty((len(statistics), scoring.pattern.block))
    by_query = schedule.by_query(scoring.pattern, scoring.group, scoring.causal)
    launcher.run(query_kernel, QUERY_STAGES, by_query, dout, statistics, deltas, out, dq, dbias)
    by_key = schedule.by_key(scoring.pattern, scoring.group, scoring.causal)
    launcher.run(key_kernel, KEY_STAGES, by_key, dout, statistics, deltas, dk, dv)
    return dq, dk, dv


@triton.jit
def load_statistics(
    statistics: tl.tensor, row: tl.tensor, queries: tl.tensor, BLOCK: tl.constexpr, SCALE_LATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The queries' largest scores, and log2 of their sums. With `SCALE_LATE` the second includes both."""
    if SCALE_LATE:
        log_total = tl.load(statistics + row * BLOCK + queries)
        peak = tl.zeros_like(log_total)
    else:
        peak = tl.load(statistics + 2 * row * BLOCK + queries)
        log_total = tl.load(statistics + (2 * row + 1) * BLOCK + queries)
    return peak, log_total


@triton.jit
def softmax_weights(
    scores: tl.tensor, peak: tl.tensor, log_total: tl.tensor, scale: tl.tensor, SCALE_LATE: tl.constexpr
) -> tl.tensor:
    exponents = scores * (scale * LOG2_E) if SCALE_LATE else (scores - peak) * LOG2_E
    return tl.exp2(exponents - log_total)


@triton.jit(do_not_specialize=["columns"])
def query_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    statistics: tl.tensor,
    deltas: tl.tensor,
    out: tl.tensor,
    dq: tl.tensor,
    dbias: tl.tensor,
    tasks: tl.tensor,
    partners: tl.tensor,
    mask: tl.tensor,
    mask_slots: tl.tensor,
    bias: tl.tensor,
    bias_slots: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALE_LATE: tl.constexpr,
) -> None:
    """dq = scale ds k and dbias = ds. It also leaves delta for `key_kernel`.

    Moves q, out, dout and dq once. Reads k and v once for each block of the pattern, mostly from L2.
    """
    task, row, queries = own_task(tasks, BLOCK, TILE)
    q_tile = load_tile(q, row, queries, BLOCK, WIDTH)
    dout_tile = load_tile(dout, row, queries, BLOCK, VALUE_WIDTH)
    out_tile = load_tile(out, row, queries, BLOCK, VALUE_WIDTH)
    delta = tl.sum(out_tile.to(tl.float32) * dout_tile.to(tl.float32), 1)
    tl.store(deltas + row * BLOCK + queries, delta)
    peak, log_total = load_statistics(statistics, row, queries, BLOCK, SCALE_LATE)
    dq_tile = tl.zeros(q_tile.shape, tl.float32)
    for DIAGONAL in tl.static_range(1 + CAUSAL):
        first = tl.load(task + 1 + DIAGONAL)
        steps = (tl.load(task + 2 + DIAGONAL) - first) * (BLOCK // TILE)
        for step in range(steps):
            key_row, keys = visit(partners + first, step, BLOCK, TILE)
            cell = row * columns + key_row % columns
            k_tile = load_tile(k, key_row, keys, BLOCK, WIDTH)
            v_tile = load_tile(v, key_row, keys, BLOCK, VALUE_WIDTH)
            products = dot(q_tile, tl.trans(k_tile))
            dweights = dot(dout_tile, tl.trans(v_tile))
            scores = adjusted(
                products,
                cell,
                queries[:, None],
                keys[None, :],
                mask,
                mask_slots,
                bias,
                bias_slots,
                scale,
                BLOCK,
                DIAGONAL,
                SCALE_LATE,
            )
            weights = softmax_weights(scores, peak[:, None], log_total[:, None], scale, SCALE_LATE)
            dscores = (weights * (dweights - delta[:, None])).to(k_tile.dtype)
            if dbias is not None:
                offsets, present = score_offsets(bias_slots, cell, queries[:, None], keys[None, :], BLOCK)
                tl.store(dbias + offsets, dscores, present)
            dq_tile = dot(dscores, k_tile, dq_tile)
    store_tile(dq, dq_tile * scale, row, queries, BLOCK, WIDTH)


@triton.jit(do_not_specialize=["columns"])
def key_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    statistics: tl.tensor,
    deltas: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    tasks: tl.tensor,
    partners: tl.tensor,
    mask: tl.tensor,
    mask_slots: tl.tensor,
    bias: tl.tensor,
    bias_slots: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALE_LATE: tl.constexpr,
) -> None:
    """dk = scale ds^T q and dv = p^T dout. Its tiles of scores are keys by queries, so none is transposed.

    Moves k, v, dk and dv once. Reads q and dout once for each block of the pattern, mostly from L2.
    """
    task, key_row, keys = own_task(tasks, BLOCK, TILE)
    k_tile = load_tile(k, key_row, keys, BLOCK, WIDTH)
    v_tile = load_tile(v, key_row, keys, BLOCK, VALUE_WIDTH)
    dk_tile = tl.zeros(k_tile.shape, tl.float32)
    dv_tile = tl.zeros(v_tile.shape, tl.float32)
    for DIAGONAL in tl.static_range(1 + CAUSAL):
        first = tl.load(task + 1 + DIAGONAL)
        steps = (tl.load(task + 2 + DIAGONAL) - first) * (BLOCK // TILE)
        for step in range(steps):
            row, queries = visit(partners + first, step, BLOCK, TILE)
            q_tile = load_tile(q, row, queries, BLOCK, WIDTH)
            dout_tile = load_tile(dout, row, queries, BLOCK, VALUE_WIDTH)
            peak, log_total = load_statistics(statistics, row, queries, BLOCK, SCALE_LATE)
            delta = tl.load(deltas + row * BLOCK + queries)
            products = dot(k_tile, tl.trans(q_tile))
            dweights = dot(v_tile, tl.trans(dout_tile))
            scores = adjusted(
                products,
                row * columns + key_row % columns,
                queries[None, :],
                keys[:, None],
                mask,
                mask_slots,
                bias,
                bias_slots,
                scale,
                BLOCK,
                DIAGONAL,
                SCALE_LATE,
            )
            weights = softmax_weights(scores, peak[None, :], log_total[None, :], scale, SCALE_LATE)
            dv_tile = dot(weights.to(dout_tile.dtype), dout_tile, dv_tile)
            dscores = weights * (dweights - delta[None, :])
            dk_tile = dot(dscores.to(q_tile.dtype), q_tile, dk_tile)
    store_tile(dk, dk_tile * scale, key_row, keys, BLOCK, WIDTH)
    store_tile(dv, dv_tile, key_row, keys, BLOCK, VALUE_WIDTH)
