"""Keeps the stand-in in effect where torch calls back into Python, or makes tensors that no mode sees."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from harness.device.cuda.placement import is_on_host, place_on_host
from harness.device.cuda.tensors import HANDLERS, CudaTensors, collect_tensors, parsed_device


def install(mode: CudaTensors) -> None:
    _keep_active_in_backward(mode)
    _run_cuda_operators(mode)
    for name in ("from_numpy", "load"):
        setattr(torch, name, _from_outside(mode, getattr(torch, name)))


def _keep_active_in_backward(mode: CudaTensors) -> None:
    """`backward` is itself a torch function, so the mode would be off in every custom backward pass."""
    autograd: Any = torch.autograd
    stock = autograd._engine_run_backward
    depth = 0

    def mark(_: CudaTensors, func: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            return func(*args, **kwargs)
        finally:
            depth -= 1

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not depth:  # It was called with the mode off.
            return stock(outputs, *args, **kwargs)
        before = mode.all_on_host
        mode.all_on_host = not _has_device_leaf(outputs)
        try:
            with mode.active():
                results = stock(outputs, *args, **kwargs)
            for gradient in results if results and mode.all_on_host else ():
                if gradient is not None:
                    place_on_host(gradient)
            return results
        finally:
            mode.all_on_host = before

    HANDLERS.update(dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), mark))
    autograd._engine_run_backward = run_backward


def _has_device_leaf(outputs: Any) -> bool:
    if not all(isinstance(output, Tensor) and is_on_host(output) for output in outputs):
        return True
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and not is_on_host(node.variable):
            return True
        pending += [earlier for earlier, _ in node.next_functions]
    return False


def _run_cuda_operators(mode: CudaTensors) -> None:
    """A custom operator's Python runs with the mode on, and its CUDA kernel is the one for device tensors."""
    stock = torch.library.Library.impl
    kernels: dict[tuple[str, str], dict[str, Callable[..., Any]]] = {}

    def impl(library: Any, name: Any, function: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        is_built_in = library.ns in ("aten", "prims") or function is torch.library.fallthrough_kernel
        if is_built_in or key not in _BACKENDS:
            stock(library, name, function, dispatch_key, **options)
            return
        by_key = kernels.setdefault((library.ns, str(name)), {})
        is_first = not by_key.keys() & {"CPU", "CUDA"}
        by_key[key] = function

        @functools.wraps(function)
        def kernel(*args: Any, **kwargs: Any) -> Any:
            given: list[Tensor] = []
            collect_tensors(args, given)
            with torch._C.DisableTorchFunction():
                side = "CPU" if given and all(map(is_on_host, given)) else "CUDA"
            if key in ("CPU", "CUDA") and side not in by_key:
                raise NotImplementedError(
                    f"Could not run '{library.ns}::{name}' with arguments from the '{side}' backend."
                )
            with mode.active():
                return (by_key[side] if key in ("CPU", "CUDA") else function)(*args, **kwargs)

        if key not in ("CPU", "CUDA"):
            stock(library, name, kernel, key, **options)
        elif is_first:
            stock(library, name, kernel, "CPU", **options)

    torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]


_BACKENDS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")


def _from_outside(mode: CudaTensors, stock: Callable[..., Any]) -> Callable[..., Any]:
    """For `torch.from_numpy` and `torch.load`, which no mode sees. Their tensors start on the host."""

    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        if mode not in _get_current_function_mode_stack():
            return stock(*args, **kwargs)
        location = kwargs.pop("map_location", None)
        to_host = stock.__name__ == "from_numpy" or (
            isinstance(location, str | torch.device) and parsed_device(location).type == "cpu"
        )
        with torch._C.DisableTorchFunction():
            result = stock(*args, **kwargs)
            if to_host:
                torch.utils._pytree.tree_map_only(Tensor, place_on_host, result)
        return result

    return load
