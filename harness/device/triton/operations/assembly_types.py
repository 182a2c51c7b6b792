"""PTX's types: from the bits in a register to numbers, and back.

A register is an array of integers of its own width, or of booleans for a predicate. Floats narrower than
float32 are read as float32. A packed type such as `f16x2` gets a last axis of two, with the low half first.
"""

from typing import Any

import ml_dtypes
import numpy as np

from harness.device.numbers import Array, unsigned

INTEGERS = {
    f"{letter}{bits}": np.dtype(f"{'i' if letter == 's' else 'u'}{bits // 8}")
    for letter in "bsu"
    for bits in (8, 16, 32, 64)
}
ELEMENTS = {"f16": "f16", "bf16": "bf16", "f32": "f32", "f64": "f64"}
ELEMENTS |= {f"{name}x2": name for name in ("f16", "bf16", "f32")}
"""The float types that have arithmetic, and what the IR calls their elements."""
_FORMATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
FLOATS = {*ELEMENTS, *(f"{name}x2" for name in _FORMATS if name != "f64")}
ALL = {*INTEGERS, *FLOATS, "tf32", "pred"}
_WITH_NAN = ("f16", "bf16", "f32", "e4m3", "e5m2")


def format_of(kind: str) -> np.dtype[Any]:
    """Of a float type's elements."""
    return np.dtype(_FORMATS[kind.removesuffix("x2")])


def read(register: Array, kind: str) -> Array:
    if kind == "pred":
        return register.astype(bool, copy=False)
    if kind in INTEGERS:
        return register.astype(INTEGERS[kind], copy=False)
    stored = format_of(kind)
    if kind == "e2m1x2":
        bits = np.stack([register & 15, (register >> 4) & 15], axis=-1).astype(np.uint8)
    elif kind.endswith("x2"):
        bits = np.ascontiguousarray(register, f"u{2 * stored.itemsize}")[..., None]
    else:
        bits = register.astype(f"u{stored.itemsize}", copy=False)
    return bits.view(stored).astype(np.float64 if kind == "f64" else np.float32, copy=False)


def written(values: Array, kind: str) -> Array:
    """The register for these values, rounded to the nearest. The card's NaN has every bit but the sign."""
    if kind == "pred":
        return values
    if kind in INTEGERS:
        return values.astype(INTEGERS[kind], copy=False)
    stored = format_of(kind)
    bits = unsigned(values.astype(stored, copy=False))
    if kind.removesuffix("x2") in _WITH_NAN and (is_nan := np.isnan(values)).any():
        bits = np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits)
    if kind == "e2m1x2":
        return bits[..., 0] | (bits[..., 1] << 4)
    if kind.endswith("x2"):
        return np.ascontiguousarray(bits).view(f"u{2 * stored.itemsize}")[..., 0]
    return bits
