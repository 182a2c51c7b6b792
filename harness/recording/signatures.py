"""Tells calls apart, quickly: it runs for every one of a training loop's millions.

A signature is a call's arguments without their values. It has three grades: `exact`, `with_rough_sizes` and
`without_sizes`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.recording.construction import construction_of

Signature = tuple[Any, ...]
_MOST_ITEMS = 16
_EXACT_UP_TO = 64


def exact(values: Iterable[Any], depth: int = 0) -> Signature:
    """Equal for calls that differ in nothing but their tensors' values and their numbers' last digits."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            parts.append(
                (
                    Tensor,
                    value.shape,
                    value.dtype,
                    value.requires_grad,
                    value.layout is torch.strided and value.is_contiguous(),
                )
            )
        elif kind is int:
            parts.append((int, value if abs(value) <= _EXACT_UP_TO else 1 << value.bit_length()))
        elif kind is float:
            parts.append((float, value > 0, value < 0, value == 1))
        elif value is None or kind is bool or kind is torch.dtype:
            parts.append(value)
        elif isinstance(value, str):
            parts.append(value[:40])
        else:
            parts.append(_of_container(value, depth))
    return tuple(parts)


def _of_container(value: Any, depth: int) -> Any:
    construction = construction_of(value)
    if construction:
        if construction.signature is None:
            construction.signature = ()  # An object may be among its own arguments.
            construction.signature = exact([*construction.args, construction.kwargs], 1)
        return list, (type(value), getattr(value, "training", None) is False, *construction.signature)
    if depth > 2:
        return type(value)
    if isinstance(value, dict):
        value = [each for pair in list(value.items())[:_MOST_ITEMS] for each in pair]
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    if isinstance(value, list | tuple):
        return list, exact(value[: 2 * _MOST_ITEMS], depth + 1)
    return getattr(value, "__code__", None) or (
        value if isinstance(value, type) or hasattr(value, "_name_") else type(value)
    )


def with_rough_sizes(signature: Signature) -> Signature:
    """Equal for sizes that are likely to take the same path: of one order of magnitude, and as round."""
    return _coarser(signature, lambda size: (size.bit_length(), size & (size - 1) == 0, size % 16 == 0))


def without_sizes(signature: Signature) -> Signature:
    """Equal for calls that differ in their sizes alone."""
    return _coarser(signature, lambda size: min(max(size, -3), 2))


def _coarser(signature: Signature, rounded: Any) -> Signature:
    parts = []
    for part in signature:
        if type(part) is tuple and part[0] is Tensor:
            part = (Tensor, tuple(map(rounded, part[1])), *part[2:])
        elif type(part) is tuple and part[0] is int:
            part = (int, rounded(part[1]))
        elif type(part) is tuple and part[0] is list:
            part = (list, _coarser(part[1], rounded))
        parts.append(part)
    return tuple(parts)


def shapes(signature: Signature) -> list[torch.Size]:
    found = []
    for part in signature:
        if type(part) is tuple and part[0] is Tensor:
            found.append(part[1])
        elif type(part) is tuple and part[0] is list:
            found += shapes(part[1])
    return found
