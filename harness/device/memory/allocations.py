"""The memory that kernels can reach: the storages of torch's tensors."""

import weakref
from typing import Any

import numpy as np
import torch

from harness.device.backend.library import CARD, has_card, loaded
from harness.device.numbers import Array

_exposed: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()
_POISON = 0x7FFA7FFA7FFA7FFA
"""As in backend/poison.h."""


class Allocation:
    """One storage, for the length of one launch."""

    def __init__(self, name: str, storage: torch.UntypedStorage, tensor: torch.Tensor | None = None) -> None:
        self.name = name
        self.tensor = tensor
        """The argument of that name, if it was a tensor."""
        self.is_read = self.is_written = False
        self.storage = storage
        self.address = storage.data_ptr()
        self.nbytes = storage.nbytes()
        self.may_hold_poison = has_card() and loaded().may_hold_poison(self.address)
        self._views: dict[Any, Array] = {}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}

    def in_own_indices(self, element: int, itemsize: int) -> str:
        """Where an element of the storage is in the argument, as a clause. Empty if it has no index there."""
        tensor = self.tensor
        if tensor is None or tensor.itemsize != itemsize or not tensor.dim():
            return ""
        index = [0] * tensor.dim()
        rest = element - int(tensor.storage_offset())
        axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.stride(axis)]
        for axis in sorted(axes, key=tensor.stride, reverse=True) or [tensor.dim() - 1]:
            index[axis], rest = divmod(rest, tensor.stride(axis) or 1)
        return "" if rest else f", which is {self.name}{index} for the shape {list(tensor.shape)}"

    def elements(self, dtype: np.dtype[Any]) -> Array:
        view = self._views.get(dtype)
        if view is None:
            # Through a copy of the interface: an array that referred to `self` would make a cycle, and keep
            # the storage alive until the next collection.
            raw = np.asarray(_Interface(self.__array_interface__)) if self.nbytes else np.empty(0, np.uint8)
            view = raw[: self.nbytes - self.nbytes % dtype.itemsize].view(dtype)
            self._views[dtype] = view
        return view


class _Interface:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def watch_host_addresses() -> None:
    """Remember each host storage whose address Python is told, since a kernel may get that as an integer."""

    def data_ptr(tensor: torch.Tensor) -> int:
        address = torch._C.TensorBase.data_ptr(tensor)
        if address and tensor.is_cpu:
            with torch._C.DisableTorchFunction():
                storage = tensor.untyped_storage()
            _exposed[storage.data_ptr()] = storage
        return address

    torch.Tensor.data_ptr = data_ptr  # type: ignore[method-assign, assignment]


def exposed_storages() -> list[torch.UntypedStorage]:
    """All that an integer may be an address in."""
    storage_of: Any = torch._C._construct_storage_from_data_pointer
    blocks = loaded().blocks() if has_card() else []
    return [
        *_exposed.values(),
        *(storage_of(start, CARD, size) for start, size in blocks),
    ]


def storage_at(address: int) -> torch.UntypedStorage | None:
    return next((each for each in exposed_storages() if 0 <= address - each.data_ptr() < each.nbytes()), None)


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether a kernel cannot reach it. Where torch has no card, every tensor stands in for one on it."""
    return has_card() and tensor.is_cpu and not tensor.is_pinned()


def holds_poison(loaded: Array) -> Array:
    """Which of these values, as they are in memory, are the NaN that fresh floats are filled with."""
    if loaded.itemsize == 1 or "float" not in loaded.dtype.name:
        return np.zeros(loaded.shape, bool)
    return loaded.view(f"i{loaded.itemsize}") == _POISON >> (64 - 8 * loaded.itemsize)
