"""Repairs to the interpreter's arithmetic, and refusals where it would be silently wrong."""

import dataclasses
import functools
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from harness.worker.outcome import Gap

BFLOAT16 = "Triton's interpreter computes bfloat16 wrongly; run on a GPU"


def _needs_gpu(what: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Gap(f"Triton's interpreter has no {what}; run on a GPU")

    return refuse


def install() -> None:
    builder, kind = interpreter.interpreter_builder, interpreter.InterpreterBuilder
    # The overflow check only feeds an assertion that is switched off, and takes half of the run time.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # NVIDIA's rule: only the reduced dimension has a minimum.
    builder.codegen_fns["min_dot_size"] = lambda left, _: (
        1,
        1,
        32 if left.scalar.primitive_bitwidth == 8 else 16,
    )
    kind.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    kind.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    kind.create_inline_asm = _needs_gpu("inline assembly")
    kind.create_extern_elementwise = _needs_gpu("external functions")

    stock_dtype = interpreter._get_np_dtype
    known: dict[str, Any] = {}

    def numpy_dtype(dtype: Any) -> Any:
        """As the stock function, which rebuilds its table on every call. Every bfloat16 value passes here."""
        name = dtype.scalar.name
        if name not in known:
            if name == "bf16":
                raise Gap(BFLOAT16)
            known[name] = stock_dtype(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype
    interpreter.TensorHandle.__post_init__ = lambda self: None  # A self-check of the interpreter's.
    tl.core.validate_block_shape = _remembered(tl.core.validate_block_shape)
    _stand_in_for_libdevice()


def _remembered(validate: Any) -> Any:
    cached = functools.cache(validate)
    return lambda shape: cached(tuple(shape))


def _stand_in_for_libdevice() -> None:
    """libdevice is linked at compile time, so in the interpreter its functions silently return None."""
    from triton.language.extra import libdevice

    same = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "tanh", "sinh", "cosh"]
    known: dict[str, Any] = {
        name: getattr(np, name) for name in [*same, "sin", "cos", "tan", "floor", "ceil"]
    }
    known |= {"rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power, "abs": np.abs, "rint": np.rint}

    def elementwise(function: Any) -> Any:
        def apply(first: Any, *rest: Any) -> Any:
            data = function(
                *(interpreter.interpreter_semantic.to_tensor(x).handle.data for x in (first, *rest))
            )
            first = interpreter.interpreter_semantic.to_tensor(first)
            return tl.tensor(
                interpreter.TensorHandle(data.astype(first.handle.data.dtype), first.dtype), first.type
            )

        return apply

    for name, function in list(vars(libdevice).items()):
        if callable(function) and not name.startswith("_"):
            setattr(
                libdevice,
                name,
                elementwise(known[name]) if name in known else _needs_gpu(f"libdevice.{name}"),
            )
