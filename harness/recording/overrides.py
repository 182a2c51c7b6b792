"""Keeps the harness's own torch calls away from the kernels that a package puts in place of torch's.

Otherwise the code under test would copy and summarise the tensors by which it is judged.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.device.backend.library import has_card, loaded


class _Thread(threading.local):
    is_inspecting = False


_thread = _Thread()


@contextlib.contextmanager
def inspecting() -> Iterator[None]:
    """Calls made inside reach torch's own kernels, and no `__torch_function__`."""
    before = _thread.is_inspecting
    _thread.is_inspecting = True
    # On the emulated GPU they are on no stream, so they neither race with the program nor order its work.
    pause = loaded().pause_timeline if has_card() else bool
    was_paused = pause(True)
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        pause(was_paused)
        _thread.is_inspecting = before


def install() -> None:
    """For the overrides that are registered from now on."""
    stock = torch.library.Library.impl

    @functools.wraps(stock)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        is_override = library.ns == "aten" and (dispatch_key or library.dispatch_key) == "CUDA"
        if is_override and fn is not torch.library.fallthrough_kernel:
            # This torch may lack the operator, or a kernel for it. The harness calls no such operator.
            with contextlib.suppress(AttributeError, RuntimeError):
                fn = _unless_inspecting(_operator(op_name), fn, options.get("with_keyset", False))
        stock(library, op_name, fn, dispatch_key, **options)

    torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]


def _operator(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _unless_inspecting(operator: Any, override: Callable[..., Any], takes_keys: bool) -> Callable[..., Any]:
    replaced: Any = torch.library.get_kernel(operator, "CUDA")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    are_tensors = [isinstance(each.type, torch.TensorType) for each in operator._schema.arguments]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not _thread.is_inspecting:
            return override(*args, **kwargs)
        # A Python kernel is handed a number where the operator got one as a tensor.
        given = [
            _as_tensor(value) if is_tensor else value
            for value, is_tensor in zip(args[takes_keys:], are_tensors, strict=False)
        ]
        return replaced.call_boxed(keys, *given, **kwargs)

    return kernel


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
