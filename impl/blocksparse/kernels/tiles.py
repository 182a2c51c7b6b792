"""How programs are laid over blocks."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# 64 x 64 on four warps keeps eight 16-byte loads in flight per thread in float32.
LARGEST_TILE = 64


def launch(kernel: Any, programs: int, first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    """Run on a one-dimensional grid, the only one that may pass 65535, on the device of `first`."""
    if not programs:
        return
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *arguments, **constants)
    else:
        kernel[(programs,)](first, *arguments, **constants)


def launch_tiled(
    kernel: Any, count: int, block: int, *arguments: Any, largest: int = LARGEST_TILE, **constants: Any
) -> None:
    """Run one program per square tile of `count` blocks."""
    tile = min(block, largest)
    launch(kernel, count * (block // tile) ** 2, *arguments, BLOCK=block, TILE=tile, **constants)


@triton.jit
def own_tile(BLOCK: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's block, and the rows (as a column) and columns (as a row) of its tile, in int64."""
    program = tl.program_id(0).to(tl.int64)
    SIDE: tl.constexpr = BLOCK // TILE
    rows = program // SIDE % SIDE * TILE + tl.arange(0, TILE)
    columns = program % SIDE * TILE + tl.arange(0, TILE)
    return program // (SIDE * SIDE), rows[:, None], columns[None, :]
