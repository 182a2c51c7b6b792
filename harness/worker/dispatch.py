"""Lets the harness see every torch operator that a call runs, without changing what it does."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def _may_copy(operator: Any) -> bool:
    """Inside a custom operator, `contiguous` and its like arrive whole, and pass for views."""
    return (
        operator.namespace == "aten" and operator.is_view and operator.has_kernel_for_dispatch_key(_COMPOSITE)
    )


@contextlib.contextmanager
def _aliases_hidden() -> Iterator[None]:
    """`Subclass(tensor)` fails under any dispatch mode that has seen the alias which it makes.

    This hides them from torch's own modes too, and torch.compile cannot trace without them.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("alias", torch.library.fallthrough_kernel, "Python")
        yield


class OperatorHook(TorchDispatchMode):
    """Calls `after` with each built-in operator's result, inside custom operators too."""

    supports_higher_order_operators = True

    def __init__(self, device: str) -> None:
        super().__init__()
        self._usual_device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _aliases_hidden(), self:
            yield

    def before(self, operator: Any, args: Any) -> None:
        pass

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _may_copy(operator):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.namespace == "aten":
            with (
                torch._C.DisableTorchFunction()
            ):  # A subclass or a default device must not alter the hook's work.
                self.before(operator, args)
                return self.after(operator, args, kwargs, self.call(operator, args, kwargs))
        if not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        devices = {each.device.type for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        device = "cuda" if "cuda" in devices else "cpu" if "cpu" in devices else self._usual_device
        with self:
            return operator.redispatch(
                torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper())), *args, **kwargs
            )
