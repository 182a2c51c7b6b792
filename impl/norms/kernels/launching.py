"""Starts a kernel on the device of its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, **constants)


@cache
def multiprocessors(device: torch.device) -> int:
    """The CPU gets 1, so that small inputs go round the loops that large ones do on a GPU."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(properties, "shared_memory_per_block_optin", 48 * 1024)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


@contextmanager
def overwriting(x: Tensor, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """`x` in this shape, for a kernel to write to. Where no view has the shape, a copy is written back."""
    shaped = x.reshape(shape)
    yield shaped
    if shaped.data_ptr() != x.data_ptr():
        x.copy_(shaped.view(x.shape))
    torch.autograd.graph.increment_version(x)
