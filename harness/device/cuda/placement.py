"""Which tensors are on the host. It is a property of their storage, so views and `.data` follow.

Whatever is not known to be on the host is on the device: autograd makes gradients where Python cannot see it.
"""

import torch


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # A sparse tensor, or a wrapper of torch.func's.
        return None


def is_on_host(tensor: torch.Tensor) -> bool:
    return getattr(_storage(tensor), "_on_host", False)


def is_pinned(tensor: torch.Tensor) -> bool:
    return getattr(_storage(tensor), "_pinned", False)


def place_on_host(tensor: torch.Tensor, pinned: bool = False) -> None:
    storage = _storage(tensor)
    if storage is not None:  # torch keeps this object for as long as the storage lives.
        vars(storage)["_on_host"] = True
        if pinned:
            vars(storage)["_pinned"] = True
