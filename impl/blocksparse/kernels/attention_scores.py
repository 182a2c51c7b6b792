"""What the forward and backward kernels of attention share: their tiles, and how a score is made.

q, k and v are contiguous and have every block, so a block row is BLOCK tokens by WIDTH features, stored as
WIDTH / BLOCK square blocks. A program owns TILE tokens of one block row and visits others TILE at a time.
"""

import math

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# Plain tf32 is too coarse for float32: exp magnifies the error of a large score, and dp - delta cancels.
# Three tf32 products give float32's accuracy, but only NVIDIA's back end has them.
FLOAT32_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    if left.dtype == tl.float32:
        total = tl.dot(left, right, total, input_precision=FLOAT32_PRECISION)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def own_task(tasks: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's line of the schedule, its block row, and its tokens within that row."""
    PARTS: tl.constexpr = BLOCK // TILE
    task = tasks + (tl.program_id(0) // PARTS).to(tl.int64) * 4
    tokens = tl.program_id(0) % PARTS * TILE + tl.arange(0, TILE)
    return task, tl.load(task).to(tl.int64), tokens


@triton.jit
def visit(
    partners: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block row of this step through a list of partners, and the tokens within it."""
    PARTS: tl.constexpr = BLOCK // TILE
    return tl.load(partners + step // PARTS).to(tl.int64), step % PARTS * TILE + tl.arange(0, TILE)


@triton.jit
def tile_addresses(
    x: tl.tensor, row: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens by features, and which of the features exist."""
    features = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    offsets = features // BLOCK * (BLOCK * BLOCK) + tokens[:, None] * BLOCK + features % BLOCK
    return x + row * (BLOCK * WIDTH) + offsets, features < WIDTH


@triton.jit
def load_tile(
    x: tl.tensor, row: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    addresses, inside = tile_addresses(x, row, tokens, BLOCK, WIDTH)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def store_tile(
    x: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    addresses, inside = tile_addresses(x, row, tokens, BLOCK, WIDTH)
    tl.store(addresses, values.to(x.dtype.element_ty), inside)


@triton.jit
def score_offsets(
    slots: tl.tensor, cell: tl.tensor, queries: tl.tensor, keys: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile of scores lies in a mask or a bias, and whether that has the block."""
    slot = tl.load(slots + cell)
    return slot * (BLOCK * BLOCK) + (queries * BLOCK + keys), slot >= 0


@triton.jit
def adjusted(
    products: tl.tensor,
    cell: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    mask: tl.tensor,
    mask_slots: tl.tensor,
    bias: tl.tensor,
    bias_slots: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    DIAGONAL: tl.constexpr,
    SCALE_LATE: tl.constexpr,
) -> tl.tensor:
    """The scores of one tile of q k^T, with -inf where hidden. With `SCALE_LATE` they still lack the scale.

    `cell` is the block's place in the pattern. `queries` and `keys` are tokens within it, one as a column
    and the other as a row.
    """
    scores = products
    if not SCALE_LATE:
        scores *= scale
    if bias is not None:
        offsets, present = score_offsets(bias_slots, cell, queries, keys, BLOCK)
        scores += tl.load(bias + offsets, present, 0.0).to(tl.float32)
    if mask is not None:
        offsets, present = score_offsets(mask_slots, cell, queries, keys, BLOCK)
        scores = tl.where(tl.load(mask + offsets, present, 0), -float("inf"), scores)
    if DIAGONAL:
        scores = tl.where(keys > queries, -float("inf"), scores)
    return scores
