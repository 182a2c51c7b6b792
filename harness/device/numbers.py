"""The IR's element types in numpy.

MLIR's integers have no sign, so they are held as signed and viewed as unsigned where an operation says so.
Floats narrower than float32 are held as float32, which is far quicker, and rounded after each operation.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from harness.device.faults import CannotExecute

Array = np.ndarray[Any, Any]

_IN_MEMORY: dict[str, Any] = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
NARROW = ("f8E4M3FN", "f8E5M2", "f16", "bf16")


def in_memory(element: str) -> np.dtype[Any]:
    if element not in _IN_MEMORY:
        raise CannotExecute(f"the type {element}")
    return np.dtype(_IN_MEMORY[element])


def in_registers(element: str) -> np.dtype[Any]:
    return np.dtype(np.float32) if element in NARROW else in_memory(element)


def is_float(element: str) -> bool:
    return element[0] in "fb"


def unsigned(values: Any) -> Array:
    array = np.asarray(values)
    return array.view(f"u{array.itemsize}")


def signed(values: Any) -> Array:
    """As a signed number, a true `i1` is -1."""
    array = np.asarray(values)
    return -array.view(np.int8) if array.dtype == np.bool_ else array


def rounder(element: str) -> Callable[[Array], Array]:
    """Rounds floats of any width to the nearest of this type."""
    stored = in_memory(element)
    if element not in NARROW:
        return lambda values: values.astype(stored, copy=False)
    if stored.itemsize == 1:  # A GPU's conversion to 8 bits saturates, even for infinity.
        most = float(ml_dtypes.finfo(stored).max)
        return lambda values: values.clip(-most, most).astype(stored).astype(np.float32)
    return lambda values: values.astype(stored).astype(np.float32)


def directed(exact: Array, element: str, direction: str) -> Array:
    """Rounds toward zero (`rz`), down (`rd`), up (`ru`), or to the nearest (`rn`)."""
    nearest = rounder(element)(exact)
    if direction == "rn":
        return nearest
    if direction == "rz":
        wrong = np.abs(nearest) > np.abs(exact)
        toward = 0.0
    else:
        wrong = nearest > exact if direction == "rd" else nearest < exact
        toward = -np.inf if direction == "rd" else np.inf
    stored = nearest.astype(in_memory(element))
    stepped = np.nextafter(stored, np.full_like(stored, toward)).astype(nearest.dtype)
    return np.where(wrong, stepped, nearest)


def to_integer(values: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates and saturates, as a GPU's conversion does. NaN gives 0, or for 64 bits the sign bit alone."""
    limits = np.iinfo(dtype)
    wide = values.astype(np.float64)
    too_large = wide >= float(limits.max)
    inside = np.where(too_large | np.isnan(wide), 0, np.maximum(wide, float(limits.min))).astype(dtype)
    result = np.where(too_large, dtype.type(limits.max), inside).view(f"i{dtype.itemsize}")
    if dtype.itemsize == 8 or values.dtype == np.float64:
        return np.where(np.isnan(wide), np.iinfo(result.dtype).min, result)
    return result
