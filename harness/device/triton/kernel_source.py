"""A kernel's source: its functions, and a digest of everything that its IR depends on.

Triton's own key holds line numbers, so an edit anywhere above a kernel would compile it anew. It also misses
a constant that is reached through a module. Two releases must never share IR that differs.
"""

import ast
import enum
import hashlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from harness.device.faults import Line, Site

_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, tl.dtype)


@dataclass
class KernelSource:
    functions: list[Any] = field(default_factory=list)
    """The kernel and every jitted function that it names, in an order that follows from their text."""
    parts: list[str] = field(default_factory=list)
    is_complete: bool = True
    """False if the kernel uses an object whose meaning cannot be read off here."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.parts).encode()).hexdigest()

    def add(self, value: Any) -> None:
        if isinstance(value, JITCallable):
            self._add_function(value)
        elif isinstance(value, tl.constexpr):
            self.parts.append("constexpr")
            self.add(value.value)
        elif isinstance(value, tuple | list):
            self.parts.append(f"{type(value).__name__} {getattr(value, '_fields', len(value))}")
            for item in value:
                self.add(item)
        elif isinstance(value, _PLAIN):
            self.parts.append(repr(value))
        elif isinstance(value, ModuleType):
            self.parts.append(value.__name__)
        elif _is_library(value):
            self.parts.append(f"{value.__module__}.{getattr(value, '__qualname__', value)}")
        else:
            self.is_complete = False

    def _add_function(self, function: Any) -> None:
        if _is_library(function):
            self.parts.append(f"{function.__module__}.{function.__qualname__}")
            return
        # By identity: comparing jitted functions would hash their source.
        for index, known in enumerate(self.functions):
            if known is function:
                self.parts.append(f"function {index}")
                return
        self.functions.append(function)
        self.parts += [function.src, str(len(function.raw_src)), str(getattr(function, "noinline", None))]
        scope = function.get_capture_scope()
        for name, *attributes in _dotted_names(function):
            self.is_complete &= name != "breakpoint"  # It compiles only where there is a debugger.
            if name not in scope:
                continue
            value = scope[name]
            while attributes and isinstance(value, ModuleType):
                value = getattr(value, attributes.pop(0), None)
            self.add(value)
        self.add(function.fn.__defaults__)

    def locate(self, file: str, line: int) -> Site | None:
        for index, function in enumerate(self.functions):
            offset = line - function.starting_line_number
            if function.fn.__code__.co_filename == file and 0 <= offset < len(function.raw_src):
                return index, offset
        return None

    def line(self, site: Site) -> Line:
        function = self.functions[site[0]]
        return Line(function.fn.__code__.co_filename, function.starting_line_number + site[1])


def _is_library(value: Any) -> bool:
    """Whether the version of Triton or of Python says what it is."""
    return str(getattr(value, "__module__", "")).partition(".")[0] in (
        "triton",
        "builtins",
        "math",
    ) and callable(value)


def _dotted_names(function: Any) -> list[tuple[str, ...]]:
    """Such as ("tl", "load"). They are kept on the function, which is asked once for each specialisation."""
    known = vars(function).setdefault("_dotted_names", {})
    if function.src not in known:
        local = set(function.fn.__code__.co_varnames)
        names: dict[tuple[str, ...], None] = {}
        pending: list[ast.AST] = [ast.parse(function.src)]
        while pending:
            node = pending.pop()
            attributes: list[str] = []
            while isinstance(node, ast.Attribute):
                attributes.insert(0, node.attr)
                node = node.value
            if not isinstance(node, ast.Name):
                pending += ast.iter_child_nodes(node)
            elif node.id not in local:
                names[node.id, *attributes] = None
        known[function.src] = list(names)
    return known[function.src]
