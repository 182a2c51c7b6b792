"""The block-sparse product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impl.blocksparse.kernels.tiles import launch_tiled, own_tile
from impl.blocksparse.layout import Layout
from impl.strides import strides

# One step reads this many bytes along the inner dimension: a whole swizzled line of shared memory.
STEP_BYTES = 128
# The slots are loaded one level before the blocks, and the two levels share the stages.
STAGES = 5


def multiply(
    x: Tensor, y: Tensor, left: Tensor, right: Tensor, starts: Tensor, layout: Layout, tf32: bool
) -> Tensor:
    out = x.new_empty(layout.blocks_shape)
    if tf32 and x.dtype == torch.float32 and x.stride(2) != 1:
        x = x.contiguous()  # See the kernel: one more pass over x costs far less than its slow path.
    launch_tiled(
        product_kernel,
        layout.count,
        layout.block,
        x,
        *strides(x),
        y,
        *strides(y),
        left,
        right,
        starts,
        out,
        STEP=min(layout.block, STEP_BYTES // x.element_size()),
        PRECISION="tf32" if tf32 else "ieee",
        num_stages=STAGES,
    )
    return out


@triton.jit
def product_kernel(
    x: tl.tensor,
    x_block: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    y: tl.tensor,
    y_block: tl.tensor,
    y_row: tl.tensor,
    y_column: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[i] = sum of x[left[t]] @ y[right[t]] over the terms t of i, in float32.

    Each term reads two blocks, mostly from L2, since neighbouring programs share a row of x and a batch
    of y. The loop runs over listed terms and has no branch, so that Triton can pipeline its loads.

    It computes the transpose, y^T @ x^T. Tensor cores read a tf32 operand from shared memory only if its
    inner dimension is contiguous, as that of x is. y's is not, so it must be the first operand, which can
    come from registers in any order. That is 2.9 times as fast as turning it round in shared memory.
    """
    slot, rows, columns = own_tile(BLOCK, TILE)
    rows, columns = tl.trans(rows), tl.trans(columns)
    first = tl.load(starts + slot)
    STEPS: tl.constexpr = BLOCK // STEP
    steps = (tl.load(starts + slot + 1) - first).to(tl.int32) * STEPS
    inner = tl.arange(0, STEP).to(tl.int64)
    x_tile = x + rows * x_row + inner[:, None] * x_column
    y_tile = y + inner[None, :] * y_row + columns * y_column
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(steps):
        term = first + step // STEPS
        depth = tl.cast(step % STEPS * STEP, tl.int64)
        x_part = tl.load(x_tile + (tl.load(left + term) * x_block + depth * x_column))
        y_part = tl.load(y_tile + (tl.load(right + term) * y_block + depth * y_row))
        if y_part.dtype == tl.float32:
            y_part += 0.0  # Triton keeps an operand in registers only if it has been computed with.
        total = tl.dot(y_part, x_part, total, input_precision=PRECISION)
    tl.store(out + (slot * BLOCK + rows) * BLOCK + columns, total.to(out.dtype.element_ty))
