"""What a package's functions and classes are called, and where a program uses them."""

import ast
import functools
import importlib
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef

from harness.recording import operators

NOT_THE_PROGRAM_S = (os.path.join(Path(__file__).parents[1], ""), "<frozen ")
PASSED_THROUGH = (os.path.join(os.path.dirname(torch.__file__), ""), *NOT_THE_PROGRAM_S)
"""A call that comes by way of torch or the harness is made by whoever called those."""


class Missing(AttributeError):
    """The release has nothing of its own by this name."""


def defined_in(module: str, value: Any) -> bool:
    if isinstance(value, operators.KINDS):
        return operators.belongs_to(module, value)
    inner = inspect.unwrap(value) if callable(value) else value
    if isinstance(inner, functools.partial):
        return defined_in(module, inner.func)
    if isinstance(inner, CustomOpDef):
        inner = operators.function_of(inner)
    if inspect.ismethod(inner):
        inner = inner.__self__
    return f"{getattr(inner, '__module__', '')}.".startswith(f"{module.partition('.')[0]}.")


def resolve(module: str, path: str) -> Any:
    """What `from a.b import c` or `a.b.c` gives. A name outside the package imports nothing."""
    if path.startswith(operators.PREFIX):
        importlib.import_module(module)
        operator = operators.at(path)
        if operator is None:
            raise Missing(f"it has no {path}")
        return operator
    top, *rest = path.split(".")
    if top != module.partition(".")[0] or any(name.startswith("__") for name in rest):
        raise Missing(f"it has no {path}")
    found: Any = importlib.import_module(top)
    for index, name in enumerate(rest):
        submodule = ".".join([top, *rest[: index + 1]])
        attribute = getattr(found, name, Missing)
        # A package often has a function and a submodule of one name.
        has_the_next = index + 1 == len(rest) or hasattr(attribute, rest[index + 1])
        if attribute is Missing or not has_the_next:
            try:
                attribute = importlib.import_module(submodule)
            except ModuleNotFoundError as error:
                if not f"{submodule}.".startswith(f"{error.name}."):
                    raise  # The module is there, and one of its own imports is broken.
                if attribute is Missing:
                    raise Missing(f"it has no {path}") from None
        found = attribute
    return found


def own(module: str, path: str) -> Any:
    """A recording can only call what the package itself defines, and not what it imports."""
    found = resolve(module, path)
    if not defined_in(module, found):
        raise Missing(f"{path} is not its own")
    return found


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        """With no path of this machine."""
        path = Path(self.file).absolute()
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.name
        return f"{shown}:{self.line}".encode(errors="backslashreplace").decode()


def caller() -> Place:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PASSED_THROUGH):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


class Mention(NamedTuple):
    path: str
    line: int
    is_guarded: bool
    """Whether the program may well run without it, as under `try` or `if`."""
    is_attribute: bool = False
    """Whether it is reached with a dot, and not by an import."""


def parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None


@functools.cache
def mentions(module: str, file: str) -> list[Mention]:
    """The package's dotted names in a file of source, as its imports spell them."""
    tree = parsed(file)
    if tree is None:
        return []
    top = module.partition(".")[0]
    return [each for each in _mentions(tree, {}, False) if each.path.partition(".")[0] == top]


def _mentions(node: ast.AST, imported: dict[str, str], is_guarded: bool) -> Iterator[Mention]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            first = alias.name.partition(".")[0]
            imported[alias.asname or first] = alias.name if alias.asname else first
            yield Mention(alias.name, node.lineno, is_guarded)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        for alias in node.names:
            if alias.name != "*":
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield Mention(f"{node.module}.{alias.name}", node.lineno, is_guarded)
    elif isinstance(node, ast.Attribute):
        first, *rest = ast.unparse(node).split(".")
        if first in imported and all(name.isidentifier() for name in rest):
            yield Mention(".".join([imported[first], *rest]), node.lineno, is_guarded, is_attribute=True)
    is_guarded |= isinstance(node, ast.Try | ast.If | ast.IfExp | ast.BoolOp | ast.FunctionDef | ast.Lambda)
    for child in ast.iter_child_nodes(node):
        yield from _mentions(child, imported, is_guarded)


def _loaded(path: str) -> Any:
    """Without importing anything, or running a module's `__getattr__`."""
    parts = path.split(".")
    for split in range(len(parts), 0, -1):
        found: Any = sys.modules.get(".".join(parts[:split]))
        for name in parts[split:]:
            found = getattr(found, "__dict__", {}).get(name)
            if isinstance(found, staticmethod | classmethod):
                found = found.__func__
        if callable(found):
            return found
    return None


def exported_as(module: str, value: Any) -> str | None:
    """Its shortest name in one of the package's `__init__` files."""
    top = module.partition(".")[0]
    paths = [
        f"{name}.{key}"
        for name, loaded in list(sys.modules.items())
        if name.partition(".")[0] == top and "__path__" in getattr(loaded, "__dict__", {})
        for key, each in list(vars(loaded).items())
        if each is value and not key.startswith("_")
    ]
    return min(paths, key=lambda path: (path.count("."), path), default=None)


def path_of(module: str, value: Any, file: str) -> str | None:
    """As the calling file spells it, or else as the package exports it, or else where it is defined."""
    if isinstance(value, operators.KINDS):
        return f"{operators.PREFIX}{value}"
    for mention in mentions(module, file):
        if _loaded(mention.path) is value:
            return mention.path
    defined = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    return exported_as(module, value) or (defined if _loaded(defined) is value else None)


def is_in_package(module: str, file: str) -> bool:
    top = sys.modules.get(module.partition(".")[0])
    folders = [os.path.join(folder, "") for folder in getattr(top, "__path__", ())]
    return file.startswith(tuple(folders)) or file == getattr(top, "__file__", None)
