"""The forward pass of fused attention."""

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
    store_tile,
    visit,
)

STAGES = Stages(narrow=3, wide=5)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The result, and the statistics of each query's softmax, from which the backward pass redoes it."""
    launcher = Launcher(q, k, v, mask, bias, scoring)
    plan = schedule.by_query(scoring.pattern, scoring.group, scoring.causal)
    rows, block = len(plan.tasks), scoring.pattern.block
    out = q.new_empty((rows * launcher.value_width // block, block, block))
    statistics = q.new_empty((rows, 1 if launcher.scale_late else 2, block), dtype=torch.float32)
    launcher.run(forward_kernel, STAGES, plan, out, statistics)
    return out, statistics


@triton.jit(do_not_specialize=["columns"])
def forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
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
    """out = softmax(scores) v, with a running maximum and sum for each query (Milakov and Gimelshein, 2018).

    Reads q and writes out once. Reads k and v once for each block of the pattern, mostly from L2.
    """
    task, row, queries = own_task(tasks, BLOCK, TILE)
    q_tile = load_tile(q, row, queries, BLOCK, WIDTH)
    to_base_2 = scale * LOG2_E if SCALE_LATE else LOG2_E
    peak = tl.full((TILE,), -float("inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    result = tl.zeros((TILE, triton.next_power_of_2(VALUE_WIDTH)), tl.float32)
    # The diagonal blocks get a loop of their own, so that the others do not pay for the causal mask.
    for DIAGONAL in tl.static_range(1 + CAUSAL):
        first = tl.load(task + 1 + DIAGONAL)
        steps = (tl.load(task + 2 + DIAGONAL) - first) * (BLOCK // TILE)
        for step in range(steps):
            key_row, keys = visit(partners + first, step, BLOCK, TILE)
            k_tile = load_tile(k, key_row, keys, BLOCK, WIDTH)
            v_tile = load_tile(v, key_row, keys, BLOCK, VALUE_WIDTH)
            scores = adjusted(
                dot(q_tile, tl.trans(k_tile)),
                row * columns + key_row % columns,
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
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = finite(new_peak)
            if SCALE_LATE:
                weights = tl.exp2(scores * to_base_2 - (shift * to_base_2)[:, None])
            else:
                weights = tl.exp2((scores - shift[:, None]) * to_base_2)
            decay = tl.exp2((peak - shift) * to_base_2)
            total = total * decay + tl.sum(weights, 1)
            result = dot(weights.to(v_tile.dtype), v_tile, result * decay[:, None])
            peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # The query sees no key, and its result is 0.
    store_tile(out, result * (1 / total)[:, None], row, queries, BLOCK, VALUE_WIDTH)
    if SCALE_LATE:
        tl.store(statistics + row * BLOCK + queries, finite(peak) * to_base_2 + tl.log2(total))
    else:
        # A bias such as -1e9 would swallow the logarithm, so the two are kept apart.
        tl.store(statistics + 2 * row * BLOCK + queries, finite(peak))
        tl.store(statistics + (2 * row + 1) * BLOCK + queries, tl.log2(total))


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores with this maximum. If all are hidden, -inf - -inf would be NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)
