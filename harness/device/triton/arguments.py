"""Takes a launch's grid and arguments as Triton's launcher and CUDA do, and raises what they would."""

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from harness.device import numbers
from harness.device.backend.library import has_card
from harness.device.memory import allocations
from harness.device.triton.launch import Launch
from harness.device.triton.memory import Memory
from harness.device.triton.values import Descriptor, Pointer

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


def checked_grid(grid: Sequence[Any]) -> tuple[int, ...]:
    """Raises as Triton's launcher and CUDA do."""
    sizes = tuple(map(operator.index, grid))
    if any(abs(size) >= 2**31 for size in sizes):
        raise OverflowError("signed integer is greater than maximum")
    if math.prod(sizes) > 0 and any(
        not 0 < size <= limit for size, limit in zip(sizes, _GRID_LIMITS, strict=True)
    ):
        raise RuntimeError(
            f"Triton Error [CUDA]: invalid argument: the grid {sizes} is past the limits {_GRID_LIMITS}"
        )
    return sizes


def bind(launch: Launch, signature: Mapping[str, Any], arguments: Sequence[Any]) -> list[Any]:
    """A value for each argument of the kernel's function in the IR."""
    if len(arguments) != len(signature):
        raise TypeError(
            f"{launch.kernel.name} takes exactly {len(signature)} arguments ({len(arguments)} given)"
        )
    is_all_on_host = launch.monitor.takes_host_tensors and all(
        each.is_cpu for each in arguments if isinstance(each, torch.Tensor)
    )
    binder = _Binder(launch.memory, signature, is_all_on_host)
    return [
        value
        for (name, kind), argument in zip(signature.items(), arguments, strict=True)
        for value in binder.flattened(name, kind, argument)
    ]


class _Binder:
    def __init__(self, memory: Memory, signature: Mapping[str, Any], is_all_on_host: bool) -> None:
        self._memory = memory
        self._signature = signature
        self._is_all_on_host = is_all_on_host

    def flattened(self, name: str, kind: Any, argument: Any) -> Iterator[Any]:
        if kind == "constexpr":
            return
        if isinstance(kind, tuple):
            for index, (inner, item) in enumerate(zip(kind, argument, strict=True)):
                yield from self.flattened(f"{name}[{index}]", inner, item)
        elif kind.startswith("*"):
            yield self._pointer(name, argument)
        elif kind.startswith("tensordesc"):
            shape = tuple(np.array([size], np.int32) for size in argument.shape)
            strides = tuple(np.array([stride], np.int64) for stride in argument.strides)
            options = (argument.padding == "nan", getattr(argument, "round_f32_to_tf32", False))
            yield Descriptor(self._pointer(name, argument.base), shape, strides, *options)
            yield from (*shape, *strides)
        else:
            yield _scalar(kind, argument)

    def _pointer(self, name: str, argument: Any) -> Pointer:
        """As Triton's launcher does, it takes an address, or anything that has one."""
        if isinstance(argument, torch.Tensor):
            if allocations.is_on_host(argument) and argument.numel() and not self._is_all_on_host:
                raise _out_of_reach(name)
            allocation = self._memory.allocation(name, argument.untyped_storage(), argument)
            return Pointer(allocation, np.array([argument.storage_offset()]), argument.itemsize)
        if not isinstance(argument, int) and not hasattr(argument, "data_ptr"):
            raise TypeError("Pointer argument must be either uint64 or have data_ptr method")
        address = argument if isinstance(argument, int) else argument.data_ptr()
        itemsize = _itemsize(self._signature.get(name), argument)
        storage = allocations.storage_at(address) if address else torch.UntypedStorage()
        if storage is None or (storage.device.type == "cpu" and has_card() and not self._is_all_on_host):
            raise _out_of_reach(name)
        allocation = self._memory.allocation(name, storage)
        return Pointer(allocation, np.array([(address - storage.data_ptr()) // itemsize]), itemsize)


def _out_of_reach(name: str) -> ValueError:
    return ValueError(f"Pointer argument (`{name}`) cannot be accessed from Triton (cpu tensor?)")


def _itemsize(kind: Any, argument: Any) -> int:
    """Of what a pointer points to. A bare address has only its type in the signature, such as `*fp16`."""
    if hasattr(argument, "dtype"):
        return argument.dtype.itemsize
    bits = re.search(r"\d+", kind)
    return max(int(bits[0]) // 8, 1) if bits else 1


def _scalar(kind: str, value: Any) -> numbers.Array:
    """`kind` is as in Triton's signatures: `i32`, `u1`, `fp32`, `bf16`."""
    if kind in ("i1", "u1"):
        return np.array([bool(value)])
    if kind[0] in "iu":
        wrapped = operator.index(value) & (2 ** int(kind[1:]) - 1)
        return np.array([wrapped], f"u{int(kind[1:]) // 8}").view(f"i{int(kind[1:]) // 8}")
    with np.errstate(all="ignore"):
        if kind == "bf16":  # Triton's launcher drops the low bits of a float32, and does not round.
            value = (np.float32(value).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
        return numbers.rounder(kind.replace("fp", "f"))(np.array([float(value)]))
