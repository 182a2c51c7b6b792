"""The C types of a CUDA function's arguments, as its Python method's annotations give them."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Annotated, Any

Word = Annotated[int, "64 bits"]
"""A pointer, a size, or half of a `dim3`. A plain `int` has 32 bits."""


def argument_types(method: Callable[..., Any]) -> list[type[ctypes.c_int32] | type[ctypes.c_int64]]:
    parameters = inspect.signature(method).parameters.values()
    return [ctypes.c_int64 if each.annotation == Word else ctypes.c_int32 for each in parameters]


def put_int(address: int, value: int) -> None:
    ctypes.c_int32.from_address(address).value = value


def put_word(address: int, value: int) -> None:
    ctypes.c_int64.from_address(address).value = value
