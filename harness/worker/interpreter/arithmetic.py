"""Repairs to the interpreter's arithmetic, and refusals where it would be silently wrong."""

import dataclasses
import functools
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from harness.worker.outcome import Gap

BFLOAT16 = "Triton's interpreter computes bfloat16 wrongly; run on a GPU"


def needs_gpu(what: str) -> Any:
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
    kind.create_inline_asm = needs_gpu("inline assembly")
    kind.create_extern_elementwise = needs_gpu("external functions")

    def convert(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.dtype.scalar.is_fp8() or target.scalar.is_fp8():
            raise Gap("Triton's interpreter rounds 8-bit floats wrongly; run on a GPU")
        return stock_convert(self, source, target, rounding)

    stock_convert, kind.create_fp_to_fp = kind.create_fp_to_fp, convert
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


def _remembered(validate: Any) -> Any:
    cached = functools.cache(validate)
    return lambda shape: cached(tuple(shape))
