"""What the sequence ops accept, and the precision that they compute in."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def check_rank(rank: int, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dim() != rank:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {rank} dimensions")


def check_shape(name: str, x: Tensor | None, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; the other arguments call for {shape}")


def group_size(heads: int, shared: int) -> int:
    if not shared or heads % shared:
        raise ValueError(f"{heads} heads cannot share {shared} heads of keys; give a multiple of {shared}")
    return heads // shared
