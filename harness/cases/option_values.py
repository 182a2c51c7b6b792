"""The other values that an option of a package's function is tried with."""

import ast
import math
from collections.abc import Sequence
from typing import NamedTuple

Value = bool | int | float | str

OTHER_OPTIONS = "other options"
INVALID_OPTION = "an invalid option"
"""Each in place of one of an op's own classes."""
AXES = ("dim", "axis")
_MOST_AXIS = 4
"""A larger `dim` is a width."""
_EPSILONS = ("eps", "epsilon")
_NO_MODE = "no such mode"
_LEAST_VISIBLE = 1e-3
"""A smaller number, such as an epsilon, hardly shows in a result."""


class Setting(NamedTuple):
    """An option of one of the functions that a binding calls, with a value."""

    function: str
    """Without its module, which may differ between releases."""
    name: str
    value: Value

    def __str__(self) -> str:
        return f"{self.function}({self.name}={self.value!r})"

    @staticmethod
    def parse(text: str) -> "Setting":
        function, argument = text.removesuffix(")").split("(", 1)
        name, value = argument.split("=", 1)
        return Setting(function, name, ast.literal_eval(value))

    @property
    def option(self) -> tuple[str, str]:
        return self.function, self.name


def can_be_varied(name: str, value: object) -> bool:
    if type(value) is int:
        return name in AXES and abs(value) <= _MOST_AXIS
    return type(value) in (bool, str) or (type(value) is float and math.isfinite(value))


def other_values(name: str, value: object, words: Sequence[str]) -> Sequence[Value]:
    """`words` are what a named mode may be."""
    if not can_be_varied(name, value):
        return []
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [each for each in (value - 1, value + 1) if (each < 0) == (value < 0)]
    if isinstance(value, float):
        return [0.1 if abs(value) < _LEAST_VISIBLE else value / 2]
    return [word for word in words if word != value]


def invalid_values(name: str, value: object) -> Sequence[Value]:
    """What no release can mean to take. Any other value that was refused may become a feature."""
    if type(value) is str:
        return [_NO_MODE]
    return [-1.0] if type(value) is float and name in _EPSILONS else []
