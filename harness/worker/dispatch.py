"""Lets the harness see every torch operator that a call runs, without changing what it does."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@functools.cache
def _hide_aliases() -> torch.library.Library:
    """`Subclass(tensor)` fails under any dispatch mode that has seen the alias which it makes."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("alias", torch.library.fallthrough_kernel, "Python")
    return library


class OperatorHook(TorchDispatchMode):
    """Calls `after` with each built-in operator's result, inside custom operators too."""

    supports_higher_order_operators = True

    def __init__(self, device: str) -> None:
        super().__init__()
        _hide_aliases()
        self._backend = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper()))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    def before(self, operator: Any, args: Any) -> None:
        pass

    def after(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "aten":
            self.before(operator, args)
            return self.after(operator, args, kwargs, operator(*args, **kwargs))
        if not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        with self:
            return operator.redispatch(self._backend, *args, **kwargs)
