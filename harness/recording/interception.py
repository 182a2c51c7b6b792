"""Wraps a package's functions and classes, so that a listener is handed each call."""

import dataclasses
import enum
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, Protocol

import torch
from torch._library.custom_ops import CustomOpDef

from harness.recording import operators, overrides
from harness.recording.names import defined_in

Function = Callable[..., Any]
_TORCH_S_METHODS = {*dir(torch.nn.Module), *dir(torch.optim.Optimizer)} - {"forward", "step", "__call__"}
"""torch calls these itself, to move, print or save an object."""


@dataclasses.dataclass(eq=False)
class Callee:
    function: Function
    """What really runs."""
    named: Any
    """What the program knows by a name: the wrapped function, or the class."""
    method: str = ""
    takes_self: bool = False


class Listener(Protocol):
    def call(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def construct(self, init: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def unheard(self, function: Callable[[], Any]) -> Any:
        """Run the package's own code, whose calls are not the program's."""

    def launched(self, kernel: Function) -> None: ...


def intercept(module: str, listener: Listener) -> None:
    """For the modules that are imported already, and for those to come."""
    wrapper = _Wrapper(module, listener)
    for name, loaded in list(sys.modules.items()):
        if wrapper.owns(name) and isinstance(loaded, ModuleType):
            wrapper.wrap_module(loaded)
    sys.meta_path.insert(0, wrapper)
    overrides.install()
    for kind in operators.KINDS:
        _hear_operators(kind, module, listener)
    if importlib.util.find_spec("triton"):
        _hear_launches(module, listener)


class _Wrapper:
    def __init__(self, module: str, listener: Listener) -> None:
        self.module = module
        self.listener = listener
        self._wrapped: dict[int, tuple[Any, Any]] = {}
        """By the identity of what was wrapped, which is kept alive beside its wrapper."""

    def owns(self, name: str) -> bool:
        return name.partition(".")[0] == self.module.partition(".")[0]

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path if self.owns(name) else ():
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def wrap_module(self, module: ModuleType) -> None:
        for name, value in list(vars(module).items()):
            if not name.startswith("__"):
                vars(module)[name] = self._wrap(value)

    def _wrap(self, value: Any) -> Any:
        if id(value) in self._wrapped:
            return self._wrapped[id(value)][1]
        kinds = (FunctionType, type, functools.partial, CustomOpDef)
        if not (issubclass(type(value), kinds) or inspect.ismethod(value)) or not defined_in(
            self.module, value
        ):
            return value
        if hasattr(value, "__triton_builtin__"):  # Only the compiler calls it.
            return value
        if isinstance(value, type):
            self._wrapped[id(value)] = (value, value)
            self._wrap_class(value)
            return value
        callee = Callee(value, None)
        callee.named = (
            self._function(callee) if isinstance(value, FunctionType) else _Proxy(callee, self.listener)
        )
        self._wrapped[id(value)] = (value, callee.named)
        self._wrapped[id(callee.named)] = (callee.named, callee.named)
        return callee.named

    def _function(self, callee: Callee) -> Function:
        call = self.listener.call

        @functools.wraps(callee.function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(callee, args, kwargs)

        return wrapper

    def _wrap_class(self, kind: type) -> None:
        if issubclass(kind, torch.autograd.Function):
            self._wrap_apply(kind)
            return
        if issubclass(kind, enum.Enum | BaseException | torch.Tensor | type) or hasattr(
            kind, "__triton_aggregate__"
        ):
            return
        is_torch_s = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
        for name, member in list(vars(kind).items()):
            if name.startswith("_") and name != "__call__":
                continue
            if is_torch_s and name in _TORCH_S_METHODS:
                continue
            if isinstance(member, staticmethod):
                setattr(kind, name, staticmethod(self._wrap(member.__func__)))
            elif isinstance(member, FunctionType) and "." in member.__qualname__:
                setattr(kind, name, self._function(Callee(member, kind, name, takes_self=True)))
            elif isinstance(member, FunctionType | type):  # The class serves as a namespace.
                setattr(kind, name, self._wrap(member))
        is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
        if not is_record and isinstance(inspect.getattr_static(kind, "__init__"), FunctionType):
            self._wrap_constructor(kind)

    def _wrap_constructor(self, kind: Any) -> None:
        init = kind.__init__

        @functools.wraps(init)
        def construct(*args: Any, **kwargs: Any) -> None:
            self.listener.construct(init, args, kwargs)

        kind.__init__ = construct

    def _wrap_apply(self, kind: Any) -> None:
        stock = kind.apply.__func__
        callees: dict[type, Callee] = {}

        def apply(subclass: type, *args: Any, **kwargs: Any) -> Any:
            if subclass not in callees:
                callees[subclass] = Callee(functools.partial(stock, subclass), subclass, "apply")
            return self.listener.call(callees[subclass], args, kwargs)

        kind.apply = classmethod(apply)


class _Proxy:
    """For something callable that has attributes of its own, such as a custom operator."""

    def __init__(self, callee: Callee, listener: Listener) -> None:
        self.__wrapped__ = callee.function
        self._callee = callee
        self._listener = listener

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._listener.call(self._callee, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class _Loader:
    def __init__(self, loader: Any, wrapper: _Wrapper) -> None:
        self._loader = loader
        self._wrapper = wrapper

    def exec_module(self, module: ModuleType) -> None:
        self._wrapper.listener.unheard(lambda: self._loader.exec_module(module))
        self._wrapper.wrap_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _hear_operators(kind: Any, module: str, listener: Listener) -> None:
    stock = kind.__call__

    @functools.cache
    def callee_of(operator: Any) -> Callee | None:
        if not operators.belongs_to(module, operator):
            return None

        def function(*args: Any, **kwargs: Any) -> Any:
            return stock(operator, *args, **kwargs)

        return Callee(function, operator)

    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        callee = callee_of(operator)
        return listener.call(callee, args, kwargs) if callee else stock(operator, *args, **kwargs)

    kind.__call__ = call


def _hear_launches(module: str, listener: Listener) -> None:
    from triton.runtime.jit import KernelInterface

    stock = KernelInterface.__getitem__

    def with_grid(kernel: Any, grid: Any) -> Any:
        function = kernel
        while hasattr(function, "fn"):  # Through autotuners and heuristics.
            function = function.fn
        if defined_in(module, function):
            listener.launched(function)
        return stock(kernel, grid)

    KernelInterface.__getitem__ = with_grid
