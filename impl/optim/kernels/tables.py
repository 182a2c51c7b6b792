"""The tables that let one launch reach many tensors.

Tensors are cut into chunks, one to a program. A table holds nothing but the numbers that it is cached
under, so it cannot go stale: a gradient that moved makes a new one.
"""

from functools import lru_cache
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(2048)
ALIGNMENT = tl.constexpr(16)

# The columns of a tensor's row. The first five are addresses.
PARAM = tl.constexpr(0)
GRAD = tl.constexpr(1)
FIRST = tl.constexpr(2)
SECOND = tl.constexpr(3)
EXTRA = tl.constexpr(4)
"""AMSGrad's maximum, or the two scales of fp16 statistics."""
SIZE = tl.constexpr(5)
START = tl.constexpr(6)
"""The program that takes the tensor's first chunk."""
WHOLE = tl.constexpr(7)
"""How many of its chunks are full and aligned, and so can be moved 16 bytes at a time."""
COLUMNS = tl.constexpr(8)

Addresses = tuple[int, int, int, int, int]


def tables(addresses: list[Addresses], sizes: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """A row for each tensor, and for each chunk the number of its row."""
    # An upload is ordered only with its own stream's work.
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return _rows(tuple(addresses), tuple(sizes), device, stream), _owners(tuple(sizes), device, stream)


def _chunks(sizes: tuple[int, ...]) -> list[int]:
    return [-(-size // CHUNK.value) for size in sizes]


@lru_cache(maxsize=1024)
def _rows(addresses: tuple[Addresses, ...], sizes: tuple[int, ...], device: torch.device, _: int) -> Tensor:
    rows = []
    for five, size, start in zip(addresses, sizes, accumulate(_chunks(sizes), initial=0), strict=False):
        aligned = not any(address % ALIGNMENT.value for address in five)
        rows.append((*five, size, start, size // CHUNK.value if aligned else 0))
    return _upload(torch.tensor(rows, dtype=torch.int64, device="cpu"), device)


@lru_cache(maxsize=128)
def _owners(sizes: tuple[int, ...], device: torch.device, _: int) -> Tensor:
    counts = torch.tensor(_chunks(sizes), dtype=torch.int32, device="cpu")
    return _upload(torch.repeat_interleave(counts), device)


def _upload(table: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, since a copy from any other makes the host wait for the device."""
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
