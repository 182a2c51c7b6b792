"""torch's activation modules, which layers take as arguments. A recording holds their names and options."""

import inspect
from typing import Any

import torch

_CLASSES: dict[str, type[torch.nn.Module]] = {
    name: getattr(torch.nn, name)
    for name in ("Identity", *torch.nn.modules.activation.__all__)
    if name not in ("PReLU", "MultiheadAttention")  # These have parameters.
}


def is_activation(value: Any) -> bool:
    return _CLASSES.get(type(value).__name__) is type(value)


def options_of(activation: torch.nn.Module) -> dict[str, Any]:
    """Each keeps its constructor's arguments as attributes."""
    wanted = inspect.signature(type(activation)).parameters
    return {name: value for name, value in vars(activation).items() if name in wanted}


def named(name: str) -> type[torch.nn.Module]:
    if name not in _CLASSES:
        raise ValueError(f"{name!r} is no activation of this torch")
    return _CLASSES[name]
