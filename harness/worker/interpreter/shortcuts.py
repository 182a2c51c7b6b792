"""Direct routes for the index arithmetic that fills most kernels.

Triton's semantic layer spends some twenty calls deciding that int32 plus int32 is int32. These take
only operands whose promotion is the same in numpy, and leave everything else to that layer.
"""

import functools
import inspect
import math
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or}
_NUMBERS = {("int32", "int32"), ("int32", "int64"), ("int64", "int32"), ("int64", "int64"), ("fp32", "fp32")}
_ELEMENTS = {"int32", "int64", "fp16", "fp32"}
_RESULTS = {"?": tl.int1, "i": tl.int32, "l": tl.int64, "q": tl.int64, "f": tl.float32}
_described: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}


@functools.cache
def _sizes(shape: tuple[int, ...]) -> tuple[Any, Any]:
    return tl.constexpr(math.prod(shape)), tl.tuple([tl.constexpr(size) for size in shape])


def _initialise(self: Any, handle: Any, type: Any) -> None:
    self.handle, self.type, self.dtype = handle, type, type.scalar
    self.numel, self.shape = _sizes(tuple(type.shape) if type.is_block() else ())


def _tensor(data: Any, dtype: Any, held_as: Any, is_block: bool) -> Any:
    key = (dtype.name, data.shape if is_block else ())
    if key not in _described:
        _described[key] = vars(tl.tensor(None, tl.block_type(dtype, list(key[1])) if is_block else dtype))
    made = object.__new__(tl.tensor)
    made.__dict__ = {**_described[key], "handle": TensorHandle(data, held_as)}
    return made


def _binary(name: str, function: Any, pairs: set[tuple[str, str]], reflected: bool = False) -> None:
    stock, offsets = getattr(tl.tensor, name), function is np.add

    def operate(self: Any, other: Any, **keywords: Any) -> Any:
        left, is_block = self.dtype, type(self.type) is tl.block_type
        if type(other) is tl.tensor:
            right, data = other.dtype.name, other.handle.data
            is_block = is_block or type(other.type) is tl.block_type
        elif type(other) is int and -(2**31) <= other < 2**31:
            right, data = "int32", np.array([other], dtype=np.int32)
        else:
            return stock(self, other, **keywords)
        own = self.handle.data
        try:
            if (left.name, right) in pairs:
                result = function(data, own) if reflected else function(own, data)
                dtype = _RESULTS[result.dtype.char]
                return _tensor(result, dtype, dtype, is_block)
            if offsets and type(left) is tl.pointer_type and right in ("int32", "int64"):
                width = np.uint64(max(1, left.element_ty.primitive_bitwidth // 8))
                return _tensor(own + width * data.astype(np.uint64), left, self.handle.dtype, is_block)
        except (ValueError, KeyError):
            pass  # Shapes that do not broadcast: the semantic layer words that error.
        return stock(self, other, **keywords)

    setattr(tl.tensor, name, operate)


def _new_axes() -> None:
    stock, everything = tl.tensor.__getitem__, slice(None)

    def index(self: Any, slices: Any, **keywords: Any) -> Any:
        simple = type(slices) is tuple and all(each is None or each == everything for each in slices)
        if simple and type(self.type) is tl.block_type and slices.count(everything) == self.handle.data.ndim:
            return _tensor(self.handle.data[slices], self.dtype, self.handle.dtype, True)
        return stock(self, slices, **keywords)

    tl.tensor.__getitem__ = index


def _plain_access(pointer: Any, mask: Any, *values: Any) -> list[Any] | None:
    """The mask's and the values' handles in the pointer's shape, if nothing needs a cast or is amiss."""
    if type(pointer) is not tl.tensor or type(pointer.dtype) is not tl.pointer_type or pointer.dtype.const:
        return None
    element = pointer.dtype.element_ty
    if element.name not in _ELEMENTS:
        return None
    addresses, handles = pointer.handle.data, []
    for operand, dtype in ((mask, tl.int1), *((value, element) for value in values)):
        if type(operand) is not tl.tensor or operand.dtype.name != dtype.name:
            return None
        data, is_block = operand.handle.data, type(operand.type) is tl.block_type
        if is_block and (data.shape != addresses.shape or type(pointer.type) is not tl.block_type):
            return None
        whole = data if data.shape == addresses.shape else np.broadcast_to(data, addresses.shape)
        handles.append(TensorHandle(whole, dtype))
    return handles


def _accesses() -> None:
    stock_load, stock_store = tl.load, tl.store
    # Past the pointer and the value come cache hints, whose number depends on Triton's version.
    hints = [None] * (len(inspect.signature(interpreter_builder.create_store).parameters) - 2)

    def load(pointer: Any, mask: Any = None, *rest: Any, **options: Any) -> Any:
        if rest or options or not (handles := _plain_access(pointer, mask)):
            return stock_load(pointer, mask, *rest, **options)
        loaded = interpreter_builder.create_masked_load(pointer.handle, handles[0], None, *hints, False)
        return _tensor(loaded.data, loaded.dtype, loaded.dtype, type(pointer.type) is tl.block_type)

    def store(pointer: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> Any:
        if rest or options or not (handles := _plain_access(pointer, mask, value)):
            return stock_store(pointer, value, mask, *rest, **options)
        return interpreter_builder.create_masked_store(pointer.handle, handles[1], handles[0], *hints)

    tl.load, tl.store = load, store


def int32_scalar(value: int) -> Any:
    return _tensor(np.array([value], dtype=np.int32), tl.int32, tl.int32, False)


def install() -> None:
    tl.tensor.__init__ = _initialise
    for name, function in _ARITHMETIC.items():
        _binary(f"__{name}__", function, _NUMBERS)
        _binary(f"__r{name}__", function, _NUMBERS, reflected=True)
    for name, comparison in _COMPARISONS.items():
        _binary(f"__{name}__", comparison, _NUMBERS)
    for name, logic in _LOGIC.items():
        _binary(f"__{name}__", logic, {("int1", "int1")})
    _new_axes()
    _accesses()
