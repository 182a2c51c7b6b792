"""libdevice's functions."""

import ctypes
import ctypes.util
import functools
import math

import numpy as np
import torch

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.numbers import Array, unsigned
from harness.device.triton import rewrites
from harness.device.triton.ir import Operation
from harness.device.triton.operations import assembly_integers as bitwise
from harness.device.triton.operations import floats
from harness.device.triton.operations.arithmetic import INTEGER, through_torch
from harness.device.triton.operations.registry import BuildContext, Function, builds


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: Array) -> Array:
    sign = np.where(np.signbit(x) & ((np.floor(x) % 2 == 1) | (x == 0)), -1.0, 1.0)
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * np.exp(through_torch(torch.lgamma)(x)))


def _norm(*values: Array) -> Array:
    return np.sqrt(sum(value**2 for value in values))


def _remainder(x: Array, y: Array) -> Array:
    near = np.fmod(x, 2 * y)  # Exact, and it keeps whether the quotient is even.
    return np.where(np.isinf(y), near, near - y * np.rint(near / y))


@functools.cache
def _from_c(name: str) -> Function:
    function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), name)
    function.argtypes = (ctypes.c_int, ctypes.c_double)
    function.restype = ctypes.c_double
    return np.vectorize(lambda order, x: function(int(order), x), otypes=[np.float64])


def _bessel(name: str) -> Function:
    """Of any order, which only the C library has. libdevice gives NaN for a negative order."""
    return lambda order, x: np.where(order < 0, np.nan, _from_c(name)(order, x))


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
    **{f"{kind}n": _bessel(f"{kind}n") for kind in "jy"},
    **{f"{kind}{order}": functools.partial(_bessel(f"{kind}n"), order) for kind in "jy" for order in (0, 1)},
    "cyl_bessel_i0": lambda x: np.where(np.isinf(x), np.inf, through_torch(torch.special.i0)(x)),
    "cyl_bessel_i1": lambda x: np.where(np.isinf(x), x, through_torch(torch.special.i1)(x)),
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
    "remainder": _remainder,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "ldexp": lambda x, n: x * 2.0**n,
    "scalbn": lambda x, n: x * 2.0**n,
    "logb": lambda x: np.floor(np.log2(np.abs(x))),
}
_TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _exponent(x: Array) -> Array:
    limits = np.iinfo(np.int32)
    return np.select([np.isinf(x), np.isnan(x) | (x == 0)], [limits.max, limits.min], np.frexp(x)[1] - 1)


def _high_word(x: Array) -> Array:
    return (x.view(np.int64) & -(2**32)).view(np.float64)


def _low_24_bits(x: Array) -> Array:
    return (x << 8) >> 8


# On 32-bit integers. With a `u` before its name, each takes them as unsigned.
_OF_WORDS: dict[str, Function] = {
    "hadd": lambda a, b: (a.astype(np.int64) + b) >> 1,
    "rhadd": lambda a, b: (a.astype(np.int64) + b + 1) >> 1,
    "mul24": lambda a, b: _low_24_bits(a) * _low_24_bits(b),
    "sad": lambda a, b, c: np.abs(a.astype(np.int64) - b) + c,
}
_INT64 = np.dtype(np.int64)
# On the operands as they are.
_EXACT: dict[str, Function] = {
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("isnanf", "isnand"), np.isnan),
    **dict.fromkeys(("isinff", "isinfd"), np.isinf),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbitf", "signbitd"), np.signbit),
    **dict.fromkeys(("nextafter", "nextafterf"), np.nextafter),
    **dict.fromkeys(("fma", "fmaf"), floats.fused_multiply_add),
    **dict.fromkeys(("popc", "popcll"), bitwise.set_bits),
    **dict.fromkeys(("clz", "clzll"), bitwise.leading_zeros),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: np.where(x == 0, 0, bitwise.trailing_zeros(x) + 1)),
    **dict.fromkeys(("brev", "brevll"), bitwise.reversed_bits),
    **dict.fromkeys(("mulhi", "mul64hi"), bitwise.high_half),
    **dict.fromkeys(("umulhi", "umul64hi"), INTEGER["tt.mulhiui"]),
    **dict.fromkeys(("llrint", "llrintf"), lambda x: numbers.to_integer(np.rint(x), _INT64)),
    **dict.fromkeys(("llround", "llroundf"), lambda x: numbers.to_integer(_round_half_away(x), _INT64)),
    **dict.fromkeys(("ilogb", "ilogbf"), _exponent),
    **_OF_WORDS,
    **{f"u{name}": lambda *words, f=f: f(*map(unsigned, words)) for name, f in _OF_WORDS.items()},
    "byte_perm": lambda a, b, selectors: bitwise.permuted_bytes(*map(unsigned, (a, b, selectors & 0x7777))),
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | unsigned(low)).view(np.float64),
    "rcp64h": lambda x: _high_word(1 / _high_word(x)),
    "fast_sinf": floats.fast_sine,
    "fast_cosf": floats.fast_cosine,
    "fast_tanf": lambda x: floats.fast_sine(x) / floats.fast_cosine(x),
    "fast_fdividef": floats.fast_quotient,
    "fast_powf": lambda x, y: np.exp2(y * np.log2(x)),  # So it is NaN for a negative base.
}  # fmt: skip
# The other functions take float32's subnormals as zero, in their operands and in their result.
_KEEP_SUBNORMALS = {
    "expf", "exp10f", "logf", "log2f", "log10f", "logbf", "erfinvf", "rhypotf", "powf", "powif",
    "ldexpf", "scalbnf", "cbrtf", "rcbrtf", "copysignf", "fdimf", "nextafterf",
}  # fmt: skip


@builds("tt.extern_elementwise")
def libdevice(op: Operation, _: BuildContext) -> Function:
    name = op.text("symbol").removeprefix("__nv_")
    function = function_named(name, op.result_types[0].element)
    if function is None:
        raise CannotExecute(f"the external function {op.text('symbol')}")
    if rewrites.FLUSHES in op.attributes and name not in _KEEP_SUBNORMALS and "_as_" not in name:
        function = floats.flushing(function)
    return lambda *operands: function(*map(np.asarray, operands))


def function_named(name: str, result: str) -> Function | None:
    """`name` is without its `__nv_`, and `result` is the IR's type."""
    dtype = numbers.in_registers(result)
    if name in _EXACT:
        return lambda *operands: _EXACT[name](*operands).astype(dtype)
    if "_as_" in name:
        return lambda value: value.view(dtype)
    plain = name.removeprefix("fast_")
    real = _REAL.get(plain) or _REAL.get(plain.removesuffix("f"))
    if real:
        return lambda *operands: real(*(each.astype(np.float64) for each in operands)).astype(dtype)

    operation, direction = name.rpartition("_")[::2]
    if direction not in _TO_WHOLE:
        return None
    source, two, target = operation.partition("2")
    if two and not numbers.is_float(result):
        integer = np.dtype(f"{'u' if target.startswith('u') else 'i'}{dtype.itemsize}")
        return lambda value: numbers.to_integer(_TO_WHOLE[direction](value), integer)
    if two:
        read = unsigned if source.startswith("u") else np.asarray
        return lambda value: numbers.directed(read(value).astype(np.longdouble), result, direction)
    operation = "fma" if operation in ("fma", "fmaf") else operation[1:]  # As in `fadd_rz` and `dadd_rz`.
    return floats.directed(operation, result, direction) if operation in floats.HAVE_DIRECTIONS else None
