"""Reads typed dataclasses from untrusted JSON, and describes them as JSON Schema."""

import dataclasses
import functools
import inspect
import math
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NoReturn

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_Reader = Callable[[Any], Any]


class Mismatch(Exception):
    """Its text gains a step of the path at each level that it leaves, so a sound file pays for no paths."""


def read(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. Unknown fields are passed over, so that adding one is no new format."""
    try:
        return _reader(kind)(value)
    except Mismatch as inner:
        raise Mismatch(f"{where}{inner}") from None


@functools.cache
def _reader(kind: Any) -> _Reader:
    """A type is taken apart once, as a report has tens of thousands of values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _read_anything
    if kind in _PLAIN:
        return functools.partial(_read_plain, kind)
    if origin is Literal:
        return lambda value: value if value in arguments else _refuse(value)
    if origin is list:
        return functools.partial(_read_list, arguments[0])
    if origin is dict:
        return functools.partial(_read_dict, _reader(arguments[1]))
    if origin in (types.UnionType, typing.Union):
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    return functools.partial(_read_record, kind, fields, _required(kind))


def _required(kind: Any) -> list[str]:
    missing = dataclasses.MISSING
    return [f.name for f in dataclasses.fields(kind) if f.default is missing and f.default_factory is missing]


def _refuse(value: Any) -> NoReturn:
    raise Mismatch(f" cannot be {reprlib.repr(value)}")


def _is_portable(value: Any) -> bool:
    """Python's parser lets in NaN, infinity and whole numbers too large to compute with."""
    return math.isfinite(value) if type(value) is float else type(value) is not int or abs(value) < 2**1000


def _read_anything(value: Any) -> Any:
    if type(value) not in (dict, list):
        return value if _is_portable(value) else _refuse(value)
    for item in value.values() if type(value) is dict else value:
        _read_anything(item)
    return value


def _read_plain(kind: type, value: Any) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        return value if kind is str or _is_portable(value) else _refuse(value)
    if kind is int and type(value) is float and value.is_integer():  # JSON does not tell 1.0 from 1.
        return int(value)
    _refuse(value)


def _read_list(kind: Any, value: Any) -> list[Any]:
    if not isinstance(value, list):
        _refuse(value)
    if kind is float and set(map(type, value)) == {float} and all(map(math.isfinite, value)):
        return value  # Timing samples, which are most of a report.
    read_item, items = _reader(kind), []
    try:
        for item in value:
            items.append(read_item(item))
    except Mismatch as inner:
        raise Mismatch(f"[{len(items)}]{inner}") from None
    return items


def _read_dict(read_item: _Reader, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        _refuse(value)
    return {key: read_item(item) for key, item in value.items()}


def _read_record(kind: type, fields: dict[str, _Reader], required: list[str], value: Any) -> Any:
    if not isinstance(value, dict):
        _refuse(value)
    for name in required:
        if name not in value:
            raise Mismatch(f" has no {name!r}")
    found = {}
    try:
        for name, read_field in fields.items():
            if name in value:
                found[name] = read_field(value[name])
    except Mismatch as inner:
        raise Mismatch(f".{name}{inner}") from None
    return kind(**found)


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
    properties = {name: schema(hint) for name, hint in typing.get_type_hints(kind).items()}
    described = {} if kind.__doc__.startswith(f"{kind.__name__}(") else {"description": inspect.getdoc(kind)}
    return {**described, "type": "object", "required": _required(kind), "properties": properties}
