"""Finds the tensors and numbers in what a call takes or returns, and names them."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

_MOST_DEPTH = 6
_MOST_ITEMS = 4096
_SHORT_LIST = 8
"""A longer list of numbers is taken as one array."""
_MOST_VISITS = 20_000
_MOST_ARRAY_BYTES = 2**28
"""A larger array is a data set, and may well be mapped from disk."""
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def tensors_of(value: Any, name: str, with_numbers: bool = True) -> dict[str, torch.Tensor]:
    """Numbers and arrays come as tensors too. Text is left out: it holds versions and paths."""
    found = {}
    for path, each in itertools.islice(_walk(value, name, 0), _MOST_VISITS):
        if isinstance(each, torch.Tensor):
            if has_values(each):
                found[path] = each
        elif with_numbers and _is_numeric(each):
            array = numpy.asarray(each)
            if (
                array.dtype.char in "?bBhHiIlLqQefdFD"
                and array.dtype.isnative
                and array.nbytes <= _MOST_ARRAY_BYTES
            ):
                found[path] = torch.from_numpy(array.copy())
    return found


def held_in_subclasses(value: Any, name: str) -> dict[str, torch.Tensor]:
    """The tensors inside those that have their own dispatch, such as a quantised weight's scales."""
    found = {}
    for path, each in itertools.islice(_walk(value, name, 0), _MOST_VISITS):
        if isinstance(each, torch.Tensor) and type(each).__torch_dispatch__ is not _PLAIN_DISPATCH:
            for key, inner in vars(each).items():
                if isinstance(inner, torch.Tensor) and has_values(inner):
                    found[f"{path}.{key}"] = inner
    return found


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > _SHORT_LIST and all(isinstance(each, int | float) for each in value)
    return isinstance(value, numpy.ndarray | numpy.generic | int | float)


def _walk(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    if depth == _MOST_DEPTH or isinstance(value, torch.Tensor) or _is_numeric(value):
        return
    try:
        parts = list(itertools.islice(_parts(value), _MOST_ITEMS))
    except Exception:  # The script's objects may be half built, closed or lazy.
        return
    for part, item in parts:
        yield from _walk(item, f"{name}.{part}" if name else str(part), depth + 1)


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, torch.nn.Module):
        yield from itertools.chain(value.named_parameters(), value.named_buffers())
    elif isinstance(value, torch.optim.Optimizer):
        yield from parameters_of(value).items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Mapping):
        yield from ((key, item) for key, item in value.items() if isinstance(key, str | int))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    elif not callable(value) and type(value).__name__ != "module":
        # Whatever else an object holds is its own business.
        for key, item in getattr(value, "__dict__", {}).items():
            if isinstance(item, torch.Tensor) and not key.startswith("_"):
                yield key, item


def parameters_of(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    every = (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])
    return {f"parameter {index}": each for index, each in enumerate(every)}


def has_values(tensor: torch.Tensor) -> bool:
    """A subclass with its own dispatch has its own representation: see `held_in_subclasses`."""
    is_plain = type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and not torch.nn.parameter.is_lazy(tensor)
    if not is_plain or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return False
    if tensor.layout != torch.strided or not tensor.numel():
        return True
    try:
        return memory_of(tensor) != 0  # Sharded training frees a parameter's storage between its uses.
    except (RuntimeError, NotImplementedError):  # One of vmap's or grad's, which has no storage.
        return False


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, and 0 for one that has none."""
    is_stored = tensor.layout == torch.strided and tensor.numel() > 0
    return tensor.untyped_storage().data_ptr() if is_stored else 0
