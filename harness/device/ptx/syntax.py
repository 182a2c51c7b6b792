"""Reads PTX text. A module may hold thousands of kernels, so a function's body is read on demand."""

import functools
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.device.faults import Line

MOST_NESTING = 50
MOST_VARIABLE_BYTES = 2**31

_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_FILE = re.compile(r'^[ \t]*\.file\s+(\d{1,9})\s+"((?:[^"\\\n]|\\.)*)"[^\n]*', re.M)
_HEADER_LINE = re.compile(r"^[ \t]*\.(?:version|target|address_size)\b[^\n]*", re.M)
_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\.attribute\(.*?\)\s*)?(?:\(([^()]*)\))?\s*([\w$%]+)\s*(?:\(([^()]*)\))?"
)
_DECLARATION = re.compile(
    r"((?:\.\w+\s*(?:\(\.\w+\)\s*|\d+\s+)?)+)([\w$%]+)\s*((?:\[\d*\]\s*)*)(?:=(.*))?", re.S
)
_ITEM = re.compile(r"\s*(?:([{}])|\.loc\s([^\n]*)|([\w$%]+)\s*:(?!:)|([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*")
_PLACE = re.compile(r"(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})")
_SPACES = ("global", "const", "shared", "local", "param")


class Unreadable(Exception):
    """Text that is not PTX as nvcc writes it."""


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    size: int
    """In bytes. An array without a length has none."""
    alignment: int
    is_extern: bool
    initial: tuple[str, ...]


class Label(NamedTuple):
    name: str


class Registers(NamedTuple):
    """A declaration. `%r<3>` stands for %r0 to %r2."""

    names: tuple[str, ...]
    bits: int


class Statement(NamedTuple):
    guard: str
    opcode: str
    operands: tuple[str, ...]
    lines: tuple[Line, ...]
    """Its own, and then that of each call which it was inlined at."""


Scope = list["Statement | Label | Registers | Variable | Scope"]


def bits_of(kind: str) -> int:
    """Of a type such as `u32`, `bf16x2` or `e4m3x2`."""
    if kind == "pred":
        return 1
    found = re.fullmatch(r"(?:(?:[usbf]|bf|tf)(1|4|8|16|32|64|128)|e4m3|e5m2)(x2)?", kind)
    if not found:
        raise Unreadable(f"the type .{kind}")
    return int(found[1] or 8) * (2 if found[2] else 1)


def number(text: str, kind: str) -> int | None:
    """The bits of a literal as this type, or None if it is a name."""
    if not re.match(r"[-+]?\.?\d", text):
        return None
    value: int | float
    try:
        if text[:2].lower() in ("0f", "0d"):
            if (text[1].lower(), kind) not in (("f", "f64"), ("d", "f32")):
                return int(text[2:], 16)
            (value,) = struct.unpack(f">{text[1].lower()}", bytes.fromhex(text[2:]))
        elif re.fullmatch(r"[-+]?(0[xX][\da-fA-F]+|0[bB][01]+|\d+)U?", text):
            digits = text.removesuffix("U")
            value = int(digits, 8 if re.fullmatch(r"[-+]?0\d+", digits) else 0)
        else:
            value = float(text)
        if kind in ("f32", "f64"):
            return int.from_bytes(struct.pack(">f" if kind == "f32" else ">d", value))
    except (ValueError, OverflowError, struct.error):
        raise Unreadable(f"the number {text[:40]}") from None
    if isinstance(value, float):
        raise Unreadable(f"the number {text[:40]} as .{kind}")
    return value % 2**64


def parts_of(operand: str) -> list[str]:
    """Of a vector or a list of arguments. Any other operand is its own only part."""
    return [each.strip() for each in operand.strip("{}() \t\n").split(",") if each.strip()]


def _variable(text: str) -> Variable:
    found = _DECLARATION.fullmatch(text.strip()) if len(re.findall(r"\.\w", text[:400])) < 100 else None
    if not found:
        raise Unreadable(f"the declaration {text.strip()[:60]}")
    # What follows `.ptr` describes the memory that a parameter points to.
    words = re.findall(r"\w+", found[1].partition(".ptr")[0])
    space = next((word for word in words if word in _SPACES), "")
    kind = words[-1] if words else ""
    lengths = [int(each[:12] or 0) for each in re.findall(r"\[(\d*)\]", found[3])]
    width = bits_of(kind) // 8 * next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    initial = tuple(parts_of(re.sub(r"[{}]|generic\(|\)", " ", found[4] or "")))
    size = max(width * math.prod(lengths), len(initial) * width)
    declared = re.search(r"\.align\s+(\d{1,5})\s", found[1].partition(".ptr")[0])
    alignment = int(declared[1]) if declared else width
    if not space or not alignment or size > MOST_VARIABLE_BYTES:
        raise Unreadable(f"the declaration {text.strip()[:60]}")
    return Variable(found[2], space, kind, size, alignment, "extern" in words, initial)


@dataclass(frozen=True)
class Function:
    name: str
    head: str
    text: str
    files: dict[int, str]

    @functools.cached_property
    def _signature(self) -> list[list[Variable]]:
        found = _FUNCTION.search(self.head)
        assert found
        return [list(map(_variable, parts_of(found[group] or ""))) for group in (2, 4)]

    @property
    def results(self) -> list[Variable]:
        return self._signature[0]

    @property
    def parameters(self) -> list[Variable]:
        return self._signature[1]

    def bound(self, directive: str) -> tuple[int, ...]:
        """The numbers of a directive such as `.maxntid`, if it has that."""
        found = re.search(rf"\.{directive}\s+([\d,\s]+)", self.head)
        return tuple(map(int, re.findall(r"\d{1,9}", found[1]))) if found else ()

    @functools.cached_property
    def body(self) -> Scope:
        scopes: list[Scope] = [[]]
        lines: tuple[Line, ...] = ()
        chains: dict[tuple[str, ...], tuple[Line, ...]] = {}
        position = 0
        while item := _ITEM.match(self.text, position):
            position = item.end()
            brace, location, label, text = item.groups()
            if brace == "{" and len(scopes) < MOST_NESTING:
                inner: Scope = []
                scopes[-1].append(inner)
                scopes.append(inner)
            elif brace == "}" and len(scopes) > 1:
                scopes.pop()
            elif brace:
                raise Unreadable(f"the braces of {self.name[:60]}")
            elif location and (places := _PLACE.findall(location)):
                file, line, _ = places[0]
                outer = chains.get(places[1], ()) if len(places) > 1 else ()
                lines = (Line(self.files.get(int(file), ""), int(line)), *outer[-MOST_NESTING:])
                chains[places[0]] = lines
            elif label:
                scopes[-1].append(Label(label))
            elif text:
                scopes[-1].extend(_declared_or_done(text.strip(), lines))
        if self.text[position:].strip():
            raise Unreadable(f"the end of {self.name[:60]}")
        return scopes[0]


def _declared_or_done(text: str, lines: tuple[Line, ...]) -> Iterator[Statement | Registers | Variable]:
    if found := re.match(r"\.reg\s*\.(\w+)\s*([\w$%].*)", text, re.S):
        yield Registers(tuple(parts_of(found[2])), bits_of(found[1]))
    elif re.match(r"\.(?:extern\s+\.)?(?:shared|local|param|global|const)\b", text):
        yield _variable(text)
    elif not text.startswith((".pragma", ".callprototype", ".calltargets")) and text:
        found = re.match(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]*)\s*(.*)", text, re.S)
        assert found
        yield Statement(found[1] or "", found[2], tuple(map(str.strip, _OPERAND.findall(found[3]))), lines)


class Module:
    def __init__(self, text: str) -> None:
        self.text = text
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}
        text = _COMMENT.sub(lambda found: found[1] or " ", text)
        files = {int(index): path for index, path in _FILE.findall(text)}
        for head, body in _top_level(_HEADER_LINE.sub("", _FILE.sub("", text))):
            if found := _FUNCTION.search(head):
                if body is not None:
                    self.functions[found[3]] = Function(found[3], head, body, files)
            elif body is None and (names := re.findall(r"\s([\w$%]+)", head.partition("=")[0])):
                self._declarations[names[-1]] = head
        found = re.search(r"\.target\s+(sm_\w+)", text)
        self.target = found[1] if found else ""

    def variable(self, name: str) -> Variable | None:
        return _variable(self._declarations[name]) if name in self._declarations else None


def _top_level(text: str) -> Iterator[tuple[str, str | None]]:
    """Each declaration, and each head with its body."""
    start = opened = depth = 0
    for mark in re.finditer(r"[{};]", text):
        if mark[0] == "{":
            opened = opened if depth else mark.start()
            depth += 1
        elif mark[0] == "}" and depth:
            depth -= 1
            if not depth and not text[max(start, opened - 8) : opened].rstrip().endswith("="):
                yield text[start:opened], text[opened + 1 : mark.start()]
                start = mark.end()
        elif not depth:
            yield text[start : mark.start()], None
            start = mark.end()
