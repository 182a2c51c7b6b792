"""Replaces a kernel's launch with a loop over its programs."""

import functools
import itertools
import sys
import types
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from harness.worker.call_trace import TRACE
from harness.worker.interpreter import arithmetic, host, libdevice, memory, shortcuts
from harness.worker.interpreter.source import runnable
from harness.worker.outcome import Gap

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


class KernelError(Exception):
    """A kernel failed. Whether it would on a GPU too is for the compiler to say."""


def install() -> None:
    arithmetic.install()
    libdevice.install()
    host.install()
    memory.install()
    # Once for the process: the stock interpreter does this at every launch and every nested call.
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    shortcuts.install()
    JITFunction.run = _launch
    JITFunction.__call__ = _inline
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):  # `x.sum()`, which the compiler binds by itself.
            setattr(tl.tensor, name, functools.partialmethod(_method, member))


def _method(tensor: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(tensor, *args, **kwargs)


def _inline(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    TRACE.ran.add((kernel.fn.__code__.co_filename, kernel.fn.__qualname__))
    return runnable(kernel.fn)(*args, **kwargs)


def _argument(kernel: str, name: str, value: Any, annotation: str) -> Any:
    if type(value) is int and not annotation and -(2**31) <= value < 2**31:
        return shortcuts.int32_scalar(value)
    if isinstance(value, tuple):
        items = [_argument(kernel, name, item, "") for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if hasattr(value, "data_ptr"):
        element = tl.str_to_ty(mangle_type(value), None).element_ty
        if element.is_bf16():
            raise Gap(arithmetic.BFLOAT16)
        return memory.pointer(name, kernel, value, element)
    if isinstance(value, bool | int | float):
        default = "fp32" if isinstance(value, float) else "i1" if isinstance(value, bool) else ""
        if annotation or default:
            dtype = tl.str_to_ty(annotation or default, None)
            data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
            return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)
    return interpreter._implicit_cvt(value)


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> host.NeverCompiled:
    if warmup:
        return host.NeverCompiled()
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = kernel.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
    bound.apply_defaults()
    sizes = [*map(int, grid(dict(bound.arguments)) if callable(grid) else grid), 1, 1][:3]
    if any(size > limit for size, limit in zip(sizes, _GRID_LIMITS, strict=True)):
        raise KernelError(f"the grid {sizes} is larger than a GPU allows")
    name = kernel.fn.__name__
    arguments = [
        value if parameter.is_constexpr else _argument(name, parameter.name, value, parameter.annotation_type)
        for parameter, value in zip(kernel.params, bound.arguments.values(), strict=True)
    ]
    TRACE.emulated = True
    TRACE.launches += 0 not in sizes
    TRACE.ran.add((kernel.fn.__code__.co_filename, kernel.fn.__qualname__))
    builder, function, profiler = interpreter.interpreter_builder, runnable(kernel.fn), sys.getprofile()
    builder.set_grid_dim(*sizes)
    sys.setprofile(None)  # It would be called for every step that the interpreter takes.
    try:
        with np.errstate(all="ignore"):
            for index in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*index)
                function(*arguments)
    except (Gap, MemoryError):
        raise
    except Exception as error:
        raise KernelError(f"in {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.setprofile(profiler)
    return host.NeverCompiled()
