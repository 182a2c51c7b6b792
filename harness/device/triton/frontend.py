"""One specialisation of a kernel as IR, made by Triton's own front end and kept on disk."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import triton
import triton.language as tl
from triton._C import libtriton
from triton.compiler import compiler
from triton.language.semantic import TritonSemantic
from triton.runtime.cache import get_cache_manager

from harness.device.triton import ir, kernel_source
from harness.device.triton.kernel_source import KernelSource

_FILE = "device-ir.msgpack"
_HAS_DESCRIPTORS = 90
"""Below this capability Triton rewrites descriptors to pointers, which hides the rules that they have."""
_NO_EFFECT_ON_IR = ("num_stages", "maxnreg", "extern_libs", "ptx_options")


def sources_of(source: Any) -> KernelSource:
    found = KernelSource()
    found.add(source.fn)
    for path, value in sorted(source.constants.items()):
        found.parts.append(str(path))
        found.add(value)
    return found


def key_of(source: Any, found: KernelSource, options: Any) -> str:
    """Alignment is left out: it changes how a GPU runs a kernel, and never what the kernel means."""
    settings = {name: value for name, value in vars(options).items() if name not in _NO_EFFECT_ON_IR}
    if not any("num_warps" in part or "num_threads" in part for part in found.parts):
        del settings["num_warps"]
    parts = [found.digest, source.signature, settings, triton.knobs.language.fp32_default, _toolchain()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _toolchain() -> list[object]:
    files = (libtriton.__file__, __file__, ir.__file__, kernel_source.__file__)
    return [triton.__version__, *((os.stat(file).st_size, os.stat(file).st_mtime_ns) for file in files)]


def functions_of(source: Any, found: KernelSource, key: str, target: Any, options: Any) -> list[ir.Operation]:
    """Raises whatever Triton's front end does."""
    if not found.is_complete:
        return _compile(source, found, target, options)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        path = get_cache_manager(key).get_file(_FILE)
        if path:
            with open(path, "rb") as file:
                return msgspec.msgpack.decode(file.read(), type=list[ir.Operation])
    functions = _compile(source, found, target, options)
    with contextlib.suppress(OSError):  # A cache that cannot be written to only makes the next run slower.
        get_cache_manager(key).put(msgspec.msgpack.encode(functions), _FILE)
    return functions


def module_of(source: Any, backend: Any, options: Any) -> Any:
    """What the front end makes of a kernel, before any pass."""
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    try:
        return source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
    except Exception as error:
        compiler.filter_traceback(error)
        raise


def _compile(source: Any, found: KernelSource, target: Any, options: Any) -> list[ir.Operation]:
    _ = source.fn.cache_key  # Triton refuses some references while it computes this.
    backend = compiler.make_backend(target)
    # The overflow checks only feed assertions, which are left out unless Triton is debugging.
    options = dataclasses.replace(options, sanitize_overflow=options.sanitize_overflow and options.debug)
    with _blocks_padded_with_zeros():
        module = module_of(source, backend, options)
    context = module.context
    module = backend.make_ttir(module, {}, options, _HAS_DESCRIPTORS)
    # Triton's binding offers no flag for the generic form. MLIR falls back on it for a module that does not
    # verify, as one with an attribute of no dialect does not.
    module.set_attr("generic", libtriton.ir.builder(context).get_bool_attr(True))
    return ir.parse(module.str(), found.locate)


@contextlib.contextmanager
def _blocks_padded_with_zeros() -> Iterator[None]:
    """A block pointer without a padding option gives zeros on a GPU, and whole packages count on that.

    Left alone, its load would be one without `other`, whose masked lanes the device treats as poison.
    """
    if hasattr(tl.core, "_block_ptr"):  # From Triton 3.8.
        owner = tl.core._block_ptr
        name = "load"
        pad = _padded_by_keyword
    else:
        owner = TritonSemantic
        name = "_load_block_pointer"
        pad = _padded_by_position
    if not hasattr(owner, name):  # Triton 3.9 has no block pointers.
        yield
        return
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(pad(stock)))
    try:
        yield
    finally:
        setattr(owner, name, stock)


def _padded_by_keyword(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load(*args: Any, padding_option: Any = "", **kwargs: Any) -> Any:
        padding = tl.core._unwrap_if_constexpr(padding_option) or "zero"
        return stock(*args, padding_option=padding, **kwargs)

    return load


def _padded_by_position(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load(semantic: Any, pointer: Any, mask: Any, other: Any, check: Any, padding: Any, *rest: Any) -> Any:
        if check and not padding:  # The compiler refuses padding where no boundary is checked.
            padding = libtriton.ir.PADDING_OPTION.PAD_ZERO
        return stock(semantic, pointer, mask, other, check, padding, *rest)

    return load
