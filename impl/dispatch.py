"""Chooses between the Triton kernels and the torch path."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Literal

from torch import Tensor

# Not thread-local: autograd runs the backward pass of CUDA tensors on a thread of its own.
_forced: str | None = None


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def use_kernels(tensor: Tensor) -> bool:
    """Whether an op on this tensor takes the Triton path."""
    if _forced is not None:
        return _forced == "triton"
    return tensor.is_cuda and has_triton()


@contextmanager
def forced(path: Literal["torch", "triton"]) -> Iterator[None]:
    """Take one path on every device, in the whole process. Kernels on the CPU need `harness run`."""
    global _forced
    if path not in ("torch", "triton"):
        raise ValueError(f"forced({path!r}): the paths are 'torch' and 'triton'")
    if path == "triton" and not has_triton():
        raise RuntimeError("forced('triton'): Triton is not installed")
    previous, _forced = _forced, path
    try:
        yield
    finally:
        _forced = previous
