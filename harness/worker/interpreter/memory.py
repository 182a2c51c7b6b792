"""Checks and counts every address before the interpreter touches it.

A pointer remembers the storage that it came from, so straying into a neighbouring tensor is caught too.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from harness.report.model import Fault
from harness.worker.call_trace import TRACE


def pointer(name: str, kernel: str, tensor: Any, element: Any) -> Any:
    storage = getattr(tensor, "base", tensor).untyped_storage()
    # The interpreter hands this very object on through additions, broadcasts and reshapes.
    dtype = tl.pointer_type(element)
    dtype.origin = (storage.data_ptr(), storage.nbytes(), f"`{name}` in {kernel}")
    return tl.tensor(
        TensorHandle(np.array([tensor.data_ptr()], dtype=np.uint64), dtype), tl.pointer_type(element)
    )


def _allowed(pointers: Any, mask: Any, fault: Fault) -> tuple[Any, Any, int]:
    """The mask without the lanes that stray, those lanes (or None), and the bytes that the rest move."""
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    active = np.asarray(mask.data, dtype=bool)  # A block pointer's mask is a bare array.
    stray = None
    # A pointer made from an integer has no origin, and is left to the guard bands.
    if origin := getattr(pointers.dtype, "origin", None):
        start, size, name = origin
        # Unsigned, so an address below the start wraps around to a huge offset.
        outside = (pointers.data - np.uint64(start) >= max(size - width + 1, 0)) & active
        if outside.any():
            TRACE.faults.setdefault(fault, f"outside {name}")
            stray, active = outside, active & ~outside
    return TensorHandle(active, tl.int1), stray, int(np.count_nonzero(active)) * width


def install() -> None:
    stock = dict(vars(InterpreterBuilder))

    def load(self: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        mask, stray, moved = _allowed(pointers, mask, Fault.READS_OUTSIDE)
        TRACE.loaded += moved
        loaded = stock["create_masked_load"](self, pointers, mask, *rest, **named)
        if stray is not None:  # A GPU would read garbage, so it must not look like a masked zero.
            loaded.data[stray] = np.nan if loaded.data.dtype.kind == "f" else 0x7B
        return loaded

    def store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        mask, _, moved = _allowed(pointers, mask, Fault.WRITES_OUTSIDE)
        TRACE.stored += moved
        return stock["create_masked_store"](self, pointers, value, mask, *rest)

    def atomic(self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        mask, _, moved = _allowed(pointers, mask, Fault.WRITES_OUTSIDE)
        TRACE.loaded += moved
        TRACE.stored += moved
        return stock["create_atomic_rmw"](self, operation, pointers, value, mask, *rest)

    def bitcast(self: Any, source: Any, target: Any) -> Any:
        result = stock["create_bitcast"](self, source, target)
        if result.dtype.is_ptr() and hasattr(source.dtype, "origin"):
            result.dtype = tl.pointer_type(result.dtype.element_ty)
            result.dtype.origin = source.dtype.origin
        return result

    def select(self: Any, condition: Any, left: Any, right: Any) -> Any:
        result = stock["create_select"](self, condition, left, right)
        if result.dtype.is_ptr() and left.dtype is not right.dtype:
            result.dtype = tl.pointer_type(result.dtype.element_ty)  # Its lanes have two origins.
        return result

    InterpreterBuilder.create_masked_load = load
    InterpreterBuilder.create_masked_store = store
    InterpreterBuilder.create_atomic_rmw = atomic
    InterpreterBuilder.create_bitcast = bitcast
    InterpreterBuilder.create_select = select
