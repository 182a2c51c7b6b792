"""libdevice's functions."""

import math
from typing import Any

import numpy as np
import torch

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.ir import Operation
from harness.device.numbers import Array, unsigned
from harness.device.operations.arithmetic import INTEGER, fused_multiply_add, through_torch
from harness.device.operations.registry import Context, Function, builds


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: Array) -> Array:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1.0, 1.0)
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * np.exp(through_torch(torch.lgamma)(x)))


def _norm(*values: Array) -> Array:
    return np.sqrt(sum(value**2 for value in values))


_SAME_NAME = (
    "ceil cbrt copysign cos cosh exp exp2 expm1 fabs floor fmod hypot "
    "log log10 log1p log2 rint sin sinh sqrt tan tanh trunc"
)
# Computed in float64 and rounded once. A name stands for both precisions, and for the fast version.
_REAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")
    },
    **{name: through_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: through_torch(getattr(torch.special, f"bessel_{name}")) for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": through_torch(torch.special.i0),
    "cyl_bessel_i1": through_torch(torch.special.i1),
    "normcdf": lambda x: through_torch(torch.erfc)(-x / math.sqrt(2)) / 2,
    "normcdfinv": through_torch(torch.special.ndtri),
    "erfcinv": lambda x: -through_torch(torch.special.ndtri)(x / 2) / math.sqrt(2),
    "lgamma": through_torch(torch.lgamma),
    "tgamma": _gamma,
    "exp10": lambda x: 10.0**x,
    "pow": np.power,
    "powi": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "frsqrt_rn": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "norm3d": _norm,
    "norm4d": _norm,
    "rnorm3d": lambda *values: 1 / _norm(*values),
    "rnorm4d": lambda *values: 1 / _norm(*values),
    "sinpi": lambda x: np.where(x % 1 == 0, 0 * x, np.sin(np.pi * np.fmod(x, 2))),
    "cospi": lambda x: np.where(x % 1 == 0.5, 0, np.cos(np.pi * np.fmod(x, 2))),
    "nearbyint": np.rint,
    "round": _round_half_away,
    "remainder": lambda x, y: x - y * np.rint(x / y),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fdivide": np.divide,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "ldexp": lambda x, n: x * 2.0**n,
    "scalbn": lambda x, n: x * 2.0**n,
    "logb": lambda x: np.floor(np.log2(np.abs(x))),
}
# With a rounding direction, as in `fadd_rz`.
_DIRECTED: dict[str, Function] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt,
    "rcp": np.reciprocal, "ma": lambda a, b, c: a * b + c, "maf": lambda a, b, c: a * b + c,
}  # fmt: skip
_TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _bits(x: Any) -> Array:
    """With the bits as a last axis, the lowest first."""
    array = np.ascontiguousarray(x)
    return np.unpackbits(array[..., None].view(np.uint8), axis=-1, bitorder="little")


def _lowest_set(bits: Array) -> Array:
    return np.where(bits.any(-1), bits.argmax(-1), bits.shape[-1])


def _reversed_bits(x: Any) -> Array:
    return np.packbits(_bits(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def _signed_high_half(a: Any, b: Any) -> Array:
    return (np.asarray(a).astype(object) * np.asarray(b).astype(object)) >> (8 * a.dtype.itemsize)


_INT64 = np.dtype(np.int64)
# On the operands as they are.
_EXACT: dict[str, Function] = {
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("isnanf", "isnand"), np.isnan),
    **dict.fromkeys(("isinff", "isinfd"), np.isinf),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbitf", "signbitd"), np.signbit),
    **dict.fromkeys(("nextafter", "nextafterf"), np.nextafter),
    **dict.fromkeys(("fma", "fmaf"), fused_multiply_add),
    **dict.fromkeys(("popc", "popcll"), lambda x: _bits(x).sum(-1)),
    **dict.fromkeys(("clz", "clzll"), lambda x: _lowest_set(_bits(x)[..., ::-1])),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: np.where(np.asarray(x) == 0, 0, _lowest_set(_bits(x)) + 1)),
    **dict.fromkeys(("brev", "brevll"), _reversed_bits),
    **dict.fromkeys(("mulhi", "mul64hi"), _signed_high_half),
    **dict.fromkeys(("umulhi", "umul64hi"), INTEGER["tt.mulhiui"]),
    **dict.fromkeys(("llrint", "llrintf"), lambda x: numbers.to_integer(np.rint(x), _INT64)),
    **dict.fromkeys(("llround", "llroundf"), lambda x: numbers.to_integer(_round_half_away(x), _INT64)),
}  # fmt: skip


@builds("tt.extern_elementwise")
def libdevice(op: Operation, _: Context) -> Function:
    symbol = op.text("symbol")
    name = symbol.removeprefix("__nv_")
    result = op.result_types[0].element
    dtype = numbers.in_registers(result)
    if name in _EXACT:
        return lambda *operands: _EXACT[name](*operands).astype(dtype)
    if "_as_" in name:
        return lambda value: np.asarray(value).view(dtype)
    plain = name.removeprefix("fast_")
    real = _REAL.get(plain) or _REAL.get(plain.removesuffix("f"))
    if real:
        return lambda *operands: real(*(np.asarray(each, np.float64) for each in operands)).astype(dtype)

    operation, direction = name.rpartition("_")[::2]
    source, two, target = operation.partition("2")
    if direction in _TO_WHOLE and two and not numbers.is_float(result):
        integer = np.dtype(f"{'u' if target.startswith('u') else 'i'}{dtype.itemsize}")
        return lambda value: numbers.to_integer(_TO_WHOLE[direction](value), integer)
    if direction in _TO_WHOLE and two:
        read = unsigned if source.startswith("u") else np.asarray
        return lambda value: numbers.directed(read(value).astype(np.longdouble), result, direction)
    if direction in _TO_WHOLE and operation[1:] in _DIRECTED:
        function = _DIRECTED[operation[1:]]
        return lambda *operands: numbers.directed(
            function(*(each.astype(np.longdouble) for each in operands)), result, direction
        )
    raise CannotExecute(f"the external function {symbol}")
