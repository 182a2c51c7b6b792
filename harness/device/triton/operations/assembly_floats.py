"""PTX's instructions on floats, and its conversions.

An approximation such as `tanh.approx` gives a nearly exact result, and not the card's own error.
"""

import ml_dtypes
import numpy as np

from harness.device import numbers
from harness.device.numbers import Array
from harness.device.triton.operations import floats
from harness.device.triton.operations.assembly_integers import ORDERS
from harness.device.triton.operations.assembly_text import Semantics, UnknownAssembly
from harness.device.triton.operations.assembly_types import ELEMENTS, FLOATS, INTEGERS, format_of
from harness.device.triton.operations.registry import Function

_DIRECTIONS = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru"}
_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SOURCES = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "div": 2, "rcp": 1, "sqrt": 1}
_UNARY: dict[str, Function] = {
    "abs": np.abs,
    "neg": np.negative,
    "tanh.approx": np.tanh,
    "ex2.approx": np.exp2,
    "lg2.approx": np.log2,
    "sin.approx": floats.fast_sine,
    "cos.approx": floats.fast_cosine,
    "sqrt.approx": np.sqrt,
    "rsqrt.approx": lambda x: 1 / np.sqrt(x),
    "rcp.approx": lambda x: floats.quotient(np.ones(1, np.float32), x),
}
_BINARY: dict[str, Function] = {
    "copysign": lambda sign, x: np.copysign(x, sign),
    "div.approx": floats.fast_quotient,
    "div.full": floats.quotient,
}
_EXTREMES = {"min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum}
_AROUND = ("ftz", "sat", "relu")
"""These modifiers apply before or after the operation itself."""


def meaning(opcode: str, modifiers: list[str], kinds: list[str]) -> Semantics:
    opcode = "fma" if opcode == "mad" else opcode
    own = [each for each in modifiers if each not in _AROUND]
    name = ".".join([opcode, *own])
    kind = kinds[0]
    if len(kinds) != 1 or kind not in ELEMENTS or (kind == "f64" and "approx" in own):
        raise UnknownAssembly(".".join([name, *kinds]))
    extreme = name.removesuffix(".xorsign.abs")
    if opcode in _SOURCES and len(own) <= 1 and set(own) <= _DIRECTIONS.keys():
        function = floats.directed(opcode, ELEMENTS[kind], _DIRECTIONS[own[0]] if own else "rn")
        count = _SOURCES[opcode]
    elif extreme in _EXTREMES:
        function = (floats.with_ordered_zeros if extreme == name else floats.of_magnitudes)(
            _EXTREMES[extreme]
        )
        count = 2
    elif name in _UNARY or name in _BINARY:
        function = _UNARY.get(name) or _BINARY[name]
        count = 1 if name in _UNARY else 2
    else:
        raise UnknownAssembly(name)
    smallest = float(ml_dtypes.finfo(format_of(kind)).smallest_normal)
    return Semantics(_modified(function, modifiers, smallest), kind, (kind,) * count)


def _modified(function: Function, modifiers: list[str], smallest: float = 2.0**-126) -> Function:
    flushes, saturates, rectifies = (each in modifiers for each in _AROUND)

    def apply(*operands: Array) -> Array:
        if flushes:
            result = floats.flushed(function(*(floats.flushed(x, smallest) for x in operands)), smallest)
        else:
            result = function(*operands)
        if saturates:
            result = np.where(result > 0, np.minimum(result, 1), 0)
        return np.where(result <= 0, 0, result) if rectifies else result

    return apply


def comparison(name: str) -> Function:
    """A plain order is false for NaN, and one that ends in `u` is true."""
    order = ORDERS.get(name.removesuffix("u"))
    if order and name.endswith("u"):
        return lambda a, b: order(a, b) | np.isnan(a) | np.isnan(b)
    if order:
        return lambda a, b: order(a, b) & ~(np.isnan(a) | np.isnan(b))
    if name in ("nan", "num"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (name == "nan")
    raise UnknownAssembly(name)


def conversion(modifiers: list[str], target: str, source: str) -> Semantics:
    own = [each for each in modifiers if each not in (*_AROUND, "satfinite")]
    rounding = ".".join(own)
    if target in INTEGERS and source in INTEGERS and not own:
        return Semantics(_saturated(target) if "sat" in modifiers else np.asarray, target, (source,))
    if target in INTEGERS and source in ("f16", "bf16", "f32", "f64") and rounding in _TO_WHOLE:
        whole = _modified(_TO_WHOLE[rounding], [each for each in modifiers if each == "ftz"])
        dtype = INTEGERS[target]
        return Semantics(lambda x: numbers.to_integer(whole(x), dtype), target, (source,))
    if (target, source) == ("tf32", "f32") and modifiers in (["rn"], ["rna"]):
        return Semantics(lambda x: floats.to_tf32(x, rounding == "rna").view(np.uint32), "b32", (source,))
    if target not in FLOATS or source not in (*FLOATS, *INTEGERS):
        raise UnknownAssembly(f"cvt.{target}.{source}")

    function = _modified(_rounding(rounding, target, "satfinite" in modifiers), modifiers)
    if source in INTEGERS:
        return Semantics(lambda x: function(x.astype(np.longdouble)), target, (source,))
    if target.endswith("x2") and not source.endswith("x2"):  # The first source goes to the high half.
        return Semantics(
            lambda high, low: function(np.stack(np.broadcast_arrays(low, high), -1)), target, (source, source)
        )
    return Semantics(function, target, (source,))


def _saturated(target: str) -> Function:
    limits = np.iinfo(INTEGERS[target])
    return lambda x: x.clip(max(limits.min, np.iinfo(x.dtype).min), min(limits.max, np.iinfo(x.dtype).max))


def _rounding(rounding: str, target: str, stays_finite: bool) -> Function:
    """Rounding to the nearest is left to the write of the register."""
    function: Function
    if target == "ue8m0x2" and rounding in ("rz", "rp"):
        return lambda x: _to_power_of_two(x, rounding == "rp", stays_finite)
    if rounding in _TO_WHOLE:
        function = _TO_WHOLE[rounding]
    elif rounding in ("", "rn") and target != "ue8m0x2":
        function = np.asarray
    elif rounding in _DIRECTIONS and target in ELEMENTS:
        function = lambda x: numbers.directed(x, ELEMENTS[target], _DIRECTIONS[rounding])  # noqa: E731
    else:
        raise UnknownAssembly(f"cvt.{rounding}.{target}")
    if not stays_finite:
        return function
    limits = ml_dtypes.finfo(format_of(target))
    most = float(limits.max)
    at_most = np.fmin if limits.bits < 8 else np.minimum  # A format without NaN gives its largest value.
    return lambda x: np.maximum(at_most(function(x), most), -most)


def _to_power_of_two(x: Array, rounds_up: bool, stays_finite: bool) -> Array:
    """For `ue8m0`, which has no sign, no zero and no infinity."""
    fraction, exponent = np.frexp(np.maximum(np.abs(x).astype(np.float64), 2.0**-127))
    power = np.where(np.isfinite(x), np.ldexp(0.5, exponent + (rounds_up & (fraction > 0.5))), np.abs(x))
    return np.where(power > 2.0**127, 2.0**127 if stays_finite else np.nan, power)
