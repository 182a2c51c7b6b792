"""The memory that kernels can reach: the storages of torch's tensors."""

import weakref
from typing import Any

import numpy as np
import torch

from harness.device.numbers import Array

_exposed: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()
_poisoned: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
# NaNs that no arithmetic makes, by the width of the float.
POISON_BITS = {
    torch.float32: 0x7FDA5A5A,
    torch.bfloat16: 0x7FDA,
    torch.float16: 0x7ED5,
    torch.float64: 0x7FFB4B4B4B4B4B4B,
}


class Allocation:
    """One storage, for the length of one launch."""

    def __init__(self, name: str, storage: torch.UntypedStorage) -> None:
        self.name = name
        self.storage = storage
        self.address = storage.data_ptr()
        self.nbytes = storage.nbytes()
        self.may_hold_poison = bool(_poisoned) and storage in _poisoned
        self._views: dict[Any, Array] = {}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}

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


def watch_addresses() -> None:
    """Remember each storage whose address Python is told, since a kernel may get that as an integer."""

    def data_ptr(tensor: torch.Tensor) -> int:
        address = torch._C.TensorBase.data_ptr(tensor)
        if address:
            with torch._C.DisableTorchFunction():
                storage = tensor.untyped_storage()
            _exposed[storage.data_ptr()] = storage
        return address

    torch.Tensor.data_ptr = data_ptr  # type: ignore[method-assign, assignment]


def exposed_storages() -> list[torch.UntypedStorage]:
    return list(_exposed.values())


def poison(tensor: torch.Tensor) -> None:
    """Fills fresh memory with a pattern that a load can recognise."""
    if tensor.dtype in POISON_BITS and tensor.numel():
        storage = tensor.untyped_storage()
        Allocation("", storage).elements(np.dtype(f"i{tensor.itemsize}")).fill(POISON_BITS[tensor.dtype])
        _poisoned.add(storage)


def holds_poison(loaded: Array) -> Array:
    """Which of these floats, as they are in memory, have that pattern."""
    bits = loaded.view(f"i{loaded.itemsize}")
    found = np.zeros(bits.shape, bool)
    for dtype, pattern in POISON_BITS.items():
        if dtype.itemsize == loaded.itemsize and str(dtype) == f"torch.{loaded.dtype.name}":
            found |= bits == pattern
    return found
