"""Gives the emulated GPU to the Python processes that a program starts, as spawn, xdist and torchrun do.

A forked process has it already. Any other finds child_site/ on its path, and gets it on importing torch.
"""

import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_SETTINGS = "HARNESS_CHILDREN"
"""The environment variable that child_site/sitecustomize.py reads."""
_SITE = Path(__file__).with_name("child_site")


def call_at_start(function: str, *arguments: Any) -> None:
    """Each child is to call this `module:name`, with these arguments of plain data."""
    _add("at_start", function, arguments)


def call_with_torch(function: str, *arguments: Any) -> None:
    """Likewise, once it has imported torch."""
    _add("with_torch", function, arguments)


def environment_with_torch(function: str, *arguments: Any) -> dict[str, str]:
    """The same for one child only. Its PYTHONPATH must start with the one that is given here."""
    settings = {"prefix": sys.prefix, "with_torch": {function: arguments}}
    return {_SETTINGS: json.dumps(settings), "PYTHONPATH": str(_SITE)}


def _add(moment: str, function: str, arguments: Sequence[Any]) -> None:
    settings = json.loads(os.environ.get(_SETTINGS, "{}"))
    settings |= {"prefix": sys.prefix, moment: {**settings.get(moment, {}), function: arguments}}
    os.environ[_SETTINGS] = json.dumps(settings)
    add_to_path([_SITE])


def add_to_path(folders: Sequence[Path]) -> None:
    """In front of each child's own."""
    earlier = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([*map(str, folders), *earlier])))


def take_over(settings: dict[str, Any]) -> None:
    """In the child."""

    def call(moment: str) -> None:
        for function, arguments in settings.get(moment, {}).items():
            pkgutil.resolve_name(function)(*arguments)

    call("at_start")
    after_import("torch", lambda: call("with_torch"))


def after_import(name: str, action: Callable[[], None]) -> None:
    sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """A finder that leaves the import to the others, and acts once it is complete."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            stock = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                stock(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
