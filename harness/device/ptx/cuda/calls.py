"""Takes an extension's call of a CUDA function to the method of that name, with its arguments as numbers."""

import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

from harness.device.ptx.cuda.cublas import Cublas
from harness.device.ptx.cuda.runtime import Runtime
from harness.device.ptx.cuda.signatures import argument_types
from harness.device.ptx.kernel import demangled
from harness.device.ptx.launch import CudaDevice

_LAUNCH_FAILURE = 719
_VARIANT = re.compile(r"^_+|(?:_v2|_ptsz|_ptds)+$")
_device: CudaDevice
_libraries: tuple[Runtime, Cublas]
_thread = threading.local()


def connect(device: CudaDevice) -> None:
    """Once in a process, before any extension is loaded."""
    global _device, _libraries
    _device = device
    _libraries = (Runtime(device), Cublas(device))


def device() -> CudaDevice:
    return _device


@contextlib.contextmanager
def deferring_errors() -> Iterator[None]:
    """Around a call through ctypes, where nothing would catch a C++ exception."""
    errors: list[BaseException] = []
    earlier = getattr(_thread, "errors", None)
    _thread.errors = errors
    try:
        yield
    finally:
        _thread.errors = earlier
    if errors:
        raise errors[0]


def answer(symbol: str, arguments: int) -> int:
    """`arguments` is the address of an array of machine words. forward.cpp calls this."""
    try:
        method, types = _method_for(symbol)
        return (
            method(*(kind.from_address(arguments + 8 * index).value for index, kind in enumerate(types))) or 0
        )
    except BaseException as error:
        if getattr(_thread, "errors", None) is None:
            raise
        _thread.errors.append(error)
        return _LAUNCH_FAILURE


@functools.cache
def _method_for(symbol: str) -> tuple[Any, list[type[ctypes.c_int32] | type[ctypes.c_int64]]]:
    """`cudaGetLastError` is `get_last_error` of the runtime, and `cublasSgemm_v2` is `sgemm` of cuBLAS."""
    name = demangled(symbol).partition("(")[0]
    prefix, *words = re.findall(r"[a-z]+|[A-Z][a-z]*|\d+D?", _VARIANT.sub("", name.rpartition("::")[2])) or [
        ""
    ]
    runtime, cublas = _libraries
    if name == "at::cuda::getCurrentCUDABlasHandle":  # Its signature differs between versions of torch.
        return cublas.current_handle, []
    library = {"cuda": runtime, "harness": runtime, "cublas": cublas}.get(prefix)
    method = getattr(library, "_".join(words).lower(), None) if library else None
    if method is None:
        raise _device.refusal(f"`{name[:100]}`")
    return method, argument_types(method)
