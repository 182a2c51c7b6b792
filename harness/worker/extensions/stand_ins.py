"""What Python code holds in the place of an extension. It is the same whether or not a build is cached."""

import ctypes
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from harness.device.ptx.cuda import calls
from harness.worker.extensions.extension import Extension

_FUNCTION = re.compile(r'\w\s*\.\s*def\(\s*"([A-Za-z_]\w*)"')


class Unbuilt:
    """Anything of an extension that could not be built. It can be passed around, but not called."""

    def __init__(self, extension: Extension) -> None:
        self._extension = extension

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        self._extension.refuse()

    def __getattr__(self, name: str) -> "Unbuilt":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __mro_entries__(self, _: object) -> tuple[type]:
        """For a class that is derived from it."""
        return (type("Unbuilt", (), {"__init__": self}),)


def module_for(extension: Extension) -> ModuleType:
    """The functions that its source binds can be imported without a build. Any other name needs one."""
    module = ModuleType(extension.name)

    def attribute(name: str) -> Any:
        if name == "__all__" and extension.try_loading():
            return [each for each in vars(extension.module()) if not each.startswith("_")]
        if name.startswith("_") and f'"{name}"' not in extension.text:
            raise AttributeError(f"module {extension.name!r} has no attribute {name!r}")
        return getattr(extension.module(), name) if extension.try_loading() else Unbuilt(extension)

    if "PYBIND11_MODULE" in extension.text:
        vars(module).update({name: _function(extension, name) for name in _FUNCTION.findall(extension.text)})
    vars(module)["__getattr__"] = attribute
    return module


def _function(extension: Extension, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(extension.module(), name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__ = extension.name
    return call


class LazyLibrary(ctypes.CDLL):
    """For `ctypes`, and so for `torch.ops.load_library`. It is built once a function is looked up."""

    _extension: Extension

    def __repr__(self) -> str:
        return f"<CDLL {self._name!r}>"

    def __getitem__(self, name: str) -> Any:
        if not self._extension.try_loading():
            return Unbuilt(self._extension)
        library = self._extension.library()

        class Function(library._FuncPtr):  # type: ignore[name-defined, misc]
            _flags_ = library._FuncPtr._flags_
            _restype_ = ctypes.c_int

            def __call__(self, *arguments: Any) -> Any:
                with calls.deferring_errors():
                    return super().__call__(*arguments)

        function = Function((name, library))
        function.__name__ = name
        return function
