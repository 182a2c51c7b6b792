"""Reads the text of inline assembly, which is PTX, into a list of statements."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.device.numbers import Array
from harness.device.triton.operations.registry import Function


class UnknownAssembly(Exception):
    """The text holds something that the device does not know. The argument names it."""


Operand = str | tuple[str, ...]
"""A register or a number, or several in braces."""


@dataclass(frozen=True)
class Statement:
    name: str
    """With its modifiers and types, as in `cvt.rn.f16.f32`."""
    operands: list[Operand]
    guard: str | None
    """The predicate after `@`, with its `!` if it has one."""


class Semantics(NamedTuple):
    """What an instruction does. Types are PTX's, as in `s32` and `f16x2`."""

    function: Function
    target: str
    sources: tuple[str, ...]


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(r"(?:@(?P<guard>!?[\w%$]+) )?(?P<name>[a-z][\w.]*)(?P<operands>(?: .*|\{.*)?)")
_DECLARATION = re.compile(r"\.reg ?\.\w+ (?P<names>[^.]+)")
_OPERAND = re.compile(r"\{[^{}]*\}|[^,{}]+")
_INTEGER = re.compile(r"(-?)(0[xX][\da-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d*)U?")
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_FLOAT_BITS = re.compile(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})")


def statements(text: str) -> list[Statement]:
    """Each declared register gets a name of its own, since an inner block may use an outer one's again."""
    text = re.sub(r"\$\{(\d+)\}", r"$\1", _COMMENT.sub(" ", text))
    scopes: list[dict[str, str]] = [{}]
    found = []

    def resolved(operand: str) -> str:
        name = operand.removeprefix("!")
        own = next((scope[name] for scope in reversed(scopes) if name in scope), name)
        return operand.removesuffix(name) + own

    for number, piece in enumerate(" ".join(text.split()).split(";")):
        line = piece.lstrip("{} ")
        for brace in piece.removesuffix(line):
            if brace == "{":
                scopes.append({})
            elif brace == "}" and len(scopes) > 1:
                scopes.pop()
        if declaration := _DECLARATION.fullmatch(line):
            scopes[-1].update({name: f"{name}#{number}" for name in _declared(declaration["names"])})
        elif parts := _STATEMENT.fullmatch(line):
            operands: list[Operand] = [
                tuple(map(resolved, each[1:-1].split(","))) if each[0] == "{" else resolved(each)
                for each in _OPERAND.findall(parts["operands"].replace(" ", ""))
            ]
            found.append(Statement(parts["name"], operands, parts["guard"] and resolved(parts["guard"])))
        elif line:
            raise UnknownAssembly(line)
    return found


def _declared(text: str) -> list[str]:
    """`a<2>` declares `a0` and `a1`."""
    names = []
    for each in text.replace(" ", "").split(","):
        several = re.fullmatch(r"(.+)<(\d{1,4})>", each)
        names += [f"{several[1]}{index}" for index in range(int(several[2]))] if several else [each]
    return names


def literal(text: str, kind: str) -> Array | None:
    """The bits of a number that is an operand of this type. None if the text is no such number."""
    is_float = kind in ("f32", "f64")
    if (integer := _INTEGER.fullmatch(text)) and kind[0] in "bsup" and not kind.startswith("bf"):
        digits = integer[2]
        value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        return np.array([(-value if integer[1] else value) % 2**64], np.uint64)
    if not is_float and kind not in ("b32", "b64"):
        return None
    if bits := _FLOAT_BITS.fullmatch(text):
        size = 4 if bits[1] else 8
        number = np.array([int(bits[1] or bits[2], 16)], f"u{size}").view(f"f{size}")
    elif _DECIMAL.fullmatch(text):
        number = np.array([float(text)])
    else:
        return None
    size = int(kind[1:]) // 8
    return number.astype(f"f{size}").view(f"u{size}")
