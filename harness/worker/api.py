"""Imports one of a release's modules, and describes its public names as a user finds them."""

import contextlib
import functools
import importlib
import inspect
import re
import tempfile
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch._library.custom_ops import CustomOpDef

from harness.recording.operators import function_of
from harness.worker.failures import import_failure, sendable
from harness.worker.messages import DescribeModule, ObservedModule
from harness.worker.names import ObservedName, Parameter, SymbolKind
from harness.worker.session import Session

_MOST_DEPTH = 4
_LONGEST_DEFAULT = 80
_NO_SUCH_NAME = "no_module_has_this_name"


def describe_module(session: Session, request: DescribeModule) -> ObservedModule:
    # A module that is really a script must not leave its files in the user's folder.
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            module = importlib.import_module(request.module)
        except (Exception, SystemExit) as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if missing and f"{request.module}.".startswith(f"{missing}."):
                return ObservedModule({})
            return ObservedModule({}, failure=import_failure(error, session.root, session.module).message)
        listed = [name for name in getattr(module, "__all__", ()) if isinstance(name, str)]
        looker = _Looker(session)
        names: dict[str, ObservedName] = {}
        for name in request.only or [*listed, *_candidates(module)]:
            if name not in names:
                names |= looker.look_up(module, name)
        return ObservedModule(names, listed if hasattr(module, "__all__") else None)


def _candidates(module: ModuleType) -> list[str]:
    names = [*vars(module), *dir(module)]
    lazy = vars(module).get("__getattr__") or getattr(type(module), "__getattr__", None)
    if lazy and not _answers_to_anything(module):
        # Its names are in no list that Python knows of, so any text in its code or its tables may be one.
        tables = [value for name, value in vars(module).items() if not name.startswith("__")]
        names += _texts([getattr(getattr(lazy, "__code__", None), "co_consts", ()), *tables], _MOST_DEPTH)
    return [name for name in dict.fromkeys(names) if name.isidentifier() and not name.startswith("_")]


def _answers_to_anything(module: ModuleType) -> bool:
    try:
        getattr(module, _NO_SUCH_NAME)
    except Exception:
        return False
    return True


def _texts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list | tuple | set | frozenset):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item, depth - 1)


class _Looker:
    def __init__(self, session: Session) -> None:
        self.root = session.root
        self.package = session.module.partition(".")[0]

    def look_up(self, module: ModuleType, path: str) -> dict[str, ObservedName]:
        """The name and its members, by their paths in the module. Nothing if there is no such name."""
        *owners, name = path.split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
        except Exception:
            return {}
        return dict(self._described(owner, name, path))

    def _described(self, owner: Any, name: str, path: str) -> Iterator[tuple[str, ObservedName]]:
        is_lazy = isinstance(owner, ModuleType) and name not in vars(owner)
        try:
            value = getattr(owner, name)
        except (Exception, SystemExit) as error:
            if isinstance(owner, type) and any(name in _declared(each) for each in owner.__mro__):
                yield path, ObservedName(SymbolKind.VALUE)  # Only its instances have it.
            elif is_lazy and not _says_there_is_none(owner, error):
                failure = import_failure(error, self.root, self.package).message
                yield path, ObservedName(SymbolKind.VALUE, is_lazy=True, failure=failure)
            return
        try:
            seen = self._seen(value, is_lazy, takes_self=_is_method(owner, name))
        except Exception:  # A proxy can raise at any question.
            yield path, ObservedName(SymbolKind.VALUE, is_lazy=is_lazy)
            return
        yield path, seen
        if seen.kind is SymbolKind.CLASS and seen.is_own and path.count(".") < _MOST_DEPTH:
            own = [base for base in value.__mro__ if self._is_own(base.__module__)]
            for member in dict.fromkeys(member for base in own for member in _declared(base)):
                if not member.startswith("_") or member == "__call__":
                    yield from self._described(value, member, f"{path}.{member}")

    def _seen(self, value: Any, is_lazy: bool, takes_self: bool) -> ObservedName:
        if isinstance(value, ModuleType):
            return ObservedName(SymbolKind.MODULE, is_own=False)
        if not callable(value) and not _is_kernel(value):
            is_descriptor = hasattr(type(value), "__get__")
            return ObservedName(SymbolKind.VALUE if is_descriptor else SymbolKind.CONSTANT, is_lazy=is_lazy)
        kind = SymbolKind.CLASS if isinstance(value, type) else SymbolKind.FUNCTION
        while _is_kernel(value):
            kind = SymbolKind.KERNEL
            value = value.fn
        value = function_of(value) if isinstance(value, CustomOpDef) else value
        origin = inspect.unwrap(value.func if isinstance(value, functools.partial) else value)
        module = getattr(origin, "__module__", None)
        return ObservedName(
            kind,
            _parameters(value, takes_self),
            is_own=self._is_own(module) if hasattr(origin, "__qualname__") else None,
            is_lazy=is_lazy,
            module=module if isinstance(module, str) else "",
            qualified=sendable(str(getattr(origin, "__qualname__", ""))),
        )

    def _is_own(self, module: object) -> bool:
        return isinstance(module, str) and module.partition(".")[0] == self.package


def _says_there_is_none(module: ModuleType, error: BaseException) -> bool:
    """Some lazy modules raise KeyError, or try to import a submodule, for a name that they do not know."""
    if isinstance(error, AttributeError):
        return True
    try:
        getattr(module, _NO_SUCH_NAME)
    except Exception as usual:
        return type(usual) is type(error)
    return False


def _declared(owner: type) -> list[str]:
    return [*vars(owner), *vars(owner).get("__annotations__", ())]


def _is_method(owner: Any, name: str) -> bool:
    return isinstance(owner, type) and inspect.isfunction(inspect.getattr_static(owner, name, None))


def _is_kernel(value: Any) -> bool:
    return any(base.__name__ == "KernelInterface" for base in type(value).__mro__)


def _parameters(value: Any, takes_self: bool) -> list[Parameter] | None:
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except (TypeError, ValueError):
        return None
    if takes_self and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        parameters = parameters[1:]
    return [
        Parameter(each.name, each.kind, None if each.default is each.empty else _text(each.default))
        for each in parameters
    ]


def _text(default: Any) -> str:
    """The same in every process."""
    return sendable(re.sub(r" at 0x[0-9a-f]+| from '.*'", "", repr(default))[:_LONGEST_DEFAULT])
