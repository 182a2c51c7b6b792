"""What a call returned, as the nested tuples and dictionaries that the engine compares."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import torch

from harness.cases.case import leaves

ARGUMENT = "argument"
_MOST_DEPTH = 8
_MOST_ITEMS = 256


def plain(result: Any, depth: int = 0) -> Any:
    """An object gives its public tensors. Whatever else it holds is the release's own business."""
    if isinstance(result, torch.Tensor):
        return result if result.layout == torch.strided else result.to_dense()
    if isinstance(result, torch.dtype | enum.Enum) or (isinstance(result, int) and abs(result) >= 2**63):
        return str(result)
    if isinstance(result, bool | int | float | str):
        return result
    if depth == _MOST_DEPTH or callable(result):
        return None
    if isinstance(result, list | tuple):
        return tuple(plain(item, depth + 1) for item in result[:_MOST_ITEMS])
    if isinstance(result, Mapping):
        items = list(result.items())
    elif dataclasses.is_dataclass(result):
        items = [(each.name, getattr(result, each.name, None)) for each in dataclasses.fields(result)]
    else:
        attributes = getattr(result, "__dict__", {}).items()
        items = [
            (name, each) for name, each in attributes if isinstance(each, torch.Tensor) and name[0] != "_"
        ]
    return {str(key): plain(item, depth + 1) for key, item in items[:_MOST_ITEMS]}


def tensors_in(result: Any) -> dict[str, torch.Tensor]:
    """By the names that the engine gives them."""
    return {name: each for name, each in leaves({"output": plain(result)}) if isinstance(each, torch.Tensor)}


def name_of_written(path: str) -> str:
    """What an argument that a call wrote to is called among its results. Many are named `output`."""
    is_taken = path.partition(".")[0] in ("output", "structure", ARGUMENT)
    return f"{ARGUMENT}.{path}" if is_taken else path


def structure(result: Any) -> str:
    """A caller unpacks a tuple, and so relies on its length. A dictionary or a dataclass may grow."""
    if isinstance(result, tuple):
        return f"({', '.join(map(structure, result))})"
    return "_"
