"""Loads an extension that registers operators once one of them is looked up in `torch.ops`."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from harness.recording.operators import claim
from harness.worker.extensions.extension import Extension
from harness.worker.extensions.stand_ins import Unbuilt

_NAMESPACE = re.compile(r'TORCH_LIBRARY\w*\(\s*(\w+)|\.op\(\s*"(\w+)::')
_REGISTRATIONS = ("register_fake", "impl_abstract", "register_autograd", "register_vmap", "register_autocast")
"""Those of `torch.library` that need their operator to exist."""
_waiting: dict[Extension, set[str]] = {}
"""The namespaces of each that has been asked for, as far as its source shows them."""


def expect(extension: Extension) -> None:
    """The program has imported or opened it, and so may count on its operators."""
    named = {each for pair in _NAMESPACE.findall(extension.text) for each in pair if each}
    if "aten" in named:  # Nothing announces a call of one of those.
        extension.try_loading()
    else:
        _waiting[extension] = named | {extension.name.rpartition(".")[2]}
    claim(_waiting.get(extension, named))


def _providers(namespace: str, name: str, is_defined: bool) -> list[Extension]:
    """Those that may define this operator, or give a kernel to one that Python has defined."""
    waiting = [each for each, own in list(_waiting.items()) if namespace in own or not is_defined]
    quoted = [each for each in waiting if re.search(rf'"(\w+::)?{re.escape(name)}["(.]', each.quoted)]
    if not quoted and not is_defined:  # A macro may spell it.
        spelled = (each for each in waiting if namespace in _waiting[each])
        quoted = [
            each for each in spelled if "##" in each.text or re.search(rf"\b{re.escape(name)}\b", each.text)
        ]
    return [each for each in quoted if not each.is_loaded]


def install() -> None:
    stock = torch._ops._OpNamespace.__getattr__

    def look_up(namespace: Any, name: str) -> Any:
        if _waiting and not name.startswith("__") and namespace.name not in ("aten", "prims", "prim"):
            failed = [
                each
                for each in _providers(namespace.name, name, _is_defined(namespace.name, name))
                if not each.try_loading()
            ]
            if failed and not _is_defined(namespace.name, name):
                return Unbuilt(failed[0])
        return stock(namespace, name)

    torch._ops._OpNamespace.__getattr__ = look_up  # type: ignore[method-assign]
    for name in filter(functools.partial(hasattr, torch.library), _REGISTRATIONS):
        setattr(torch.library, name, _deferring(getattr(torch.library, name)))


def _is_defined(namespace: str, name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"))


def _deferring(register: Callable[..., Any]) -> Callable[..., Any]:
    """A registration for an operator of an extension waits until that is loaded."""

    @functools.wraps(register)
    def deferring(op: Any, *args: Any, **kwargs: Any) -> Any:
        # torch checks which module registers, by the file of the calling frame.
        source = "lambda register, *args, **kwargs: register(*args, **kwargs)"
        as_caller = eval(
            compile(source, sys._getframe(1).f_code.co_filename, "eval"), sys._getframe(1).f_globals
        )
        namespace, _, name = op.partition(".")[0].partition("::") if isinstance(op, str) else ("", "", "")
        providers = _providers(namespace, name, False) if name and not _is_defined(namespace, name) else []
        if not providers and not isinstance(op, Unbuilt):
            return as_caller(register, op, *args, **kwargs)

        def later(*more: Any) -> Any:
            for extension in providers[:1]:
                extension.after_loading.append(functools.partial(as_caller, register, op, *more, **kwargs))
            return more[0] if more else None

        return later(*args) if args or any(map(callable, kwargs.values())) else later

    return deferring
