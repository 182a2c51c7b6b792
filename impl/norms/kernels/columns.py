"""The last step of a parameter's gradient: adding up the partial sums that many programs left."""

import triton
import triton.language as tl
from torch import Tensor

from impl.norms.kernels.launching import ceil_div, launch

HEIGHT = 256
BLOCK = 16


def add_up(*pairs: tuple[Tensor | None, Tensor | None]) -> None:
    """Each of up to two pairs is a float32 matrix and the vector for its column sums, if they are wanted."""
    wanted = [(partial, out) for partial, out in pairs if partial is not None and out is not None]
    if not wanted:
        return
    first, first_out = wanted[0]
    rows, width = first.shape
    second = wanted[1] if len(wanted) == 2 else (None, None)
    arguments = (first_out, *second, rows, width)
    launch(
        column_sums_kernel, ceil_div(width, BLOCK), first, *arguments, HEIGHT=HEIGHT, BLOCK=BLOCK, num_warps=8
    )


@triton.jit
def column_sums_kernel(
    first: tl.tensor,
    first_out: tl.tensor,
    second: tl.tensor,
    second_out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the programs' rows of one or two parameters' gradients, and rounds each sum once."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first_sums = tl.zeros((HEIGHT, BLOCK), tl.float32)
    second_sums = tl.zeros((HEIGHT, BLOCK), tl.float32)
    for start in range(0, rows, HEIGHT):
        row = (start + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        inside = (row < rows) & (column < width)[None, :]
        first_sums += tl.load(first + row * width + column[None, :], inside, 0.0)
        if second is not None:
            second_sums += tl.load(second + row * width + column[None, :], inside, 0.0)
    tl.store(first_out + column, tl.sum(first_sums, 0), column < width)
    if second is not None:
        tl.store(second_out + column, tl.sum(second_sums, 0), column < width)
