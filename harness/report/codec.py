"""Reads typed dataclasses from untrusted JSON, and describes them as JSON Schema."""

import dataclasses
import functools
import inspect
import math
import reprlib
import types
import typing
from typing import Any, Literal

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_hints = functools.cache(typing.get_type_hints)


class Mismatch(Exception):
    pass


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _required(kind: Any) -> list[str]:
    missing = dataclasses.MISSING
    return [f.name for f in dataclasses.fields(kind) if f.default is missing and f.default_factory is missing]


def _is_portable(value: Any) -> bool:
    """Python's parser lets in NaN, infinity and whole numbers too large to compute with."""
    return math.isfinite(value) if type(value) is float else type(value) is not int or abs(value) < 2**1000


def read(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. Unknown fields are passed over, so that adding one is no new format."""
    if type(value) is str and (kind is str or kind is Any):
        return value
    if not _is_portable(value):
        raise Mismatch(f"{where} cannot be {reprlib.repr(value)}")
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if kind is int and type(value) is float and value.is_integer():  # JSON does not tell 1.0 from 1.
        return int(value)
    if kind is Any:
        for item in value.values() if type(value) is dict else value if type(value) is list else ():
            read(Any, item, where)
        return value
    origin, arguments = _parts(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else read(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        if arguments[0] is float and set(map(type, value)) == {float} and all(map(math.isfinite, value)):
            return value  # Timing samples, which are most of a report.
        return [read(arguments[0], item, f"{where}[{at}]") for at, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: read(arguments[1], item, where) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        if absent := [name for name in _required(kind) if name not in value]:  # type: ignore[arg-type]
            raise Mismatch(f"{where} has no {absent[0]!r}")
        fields = _hints(kind)  # type: ignore[arg-type]
        return kind(
            **{name: read(fields[name], value[name], f"{where}.{name}") for name in fields if name in value}
        )  # type: ignore[operator]
    raise Mismatch(f"{where} cannot be {reprlib.repr(value)}")


def schema(kind: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return {}
    if kind in _PLAIN:
        return {"type": _PLAIN[kind]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is list:
        return {"type": "array", "items": schema(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema(arguments[1])}
    if origin is not None:
        return {"anyOf": [schema(argument) for argument in arguments]}
    properties = {name: schema(hint) for name, hint in _hints(kind).items()}
    described = {} if kind.__doc__.startswith(f"{kind.__name__}(") else {"description": inspect.getdoc(kind)}
    return {**described, "type": "object", "required": [*_required(kind)], "properties": properties}
