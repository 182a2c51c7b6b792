"""How each of a package's objects was made, so that a call on it can make it again."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.recording.names import Place
from harness.recording.overrides import inspecting

_ATTRIBUTE = "_kernel_harness_construction"
_MOST_BUFFER_ELEMENTS = 2**20
SCALARS = (type(None), bool, int, float, str)


@dataclass(eq=False)
class Construction:
    init: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    attributes: dict[str, Any] = field(default_factory=dict)
    """Its plain public attributes, as the constructor left them."""
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    """Likewise, on the host."""
    options: list[dict[str, Any]] = field(default_factory=list)
    """For an optimizer: those of each group."""
    own_options: list[dict[str, Any]] = field(default_factory=list)
    """Those that are not the defaults, which the next release may change."""
    signature: tuple[Any, ...] | None = None
    """Its arguments, as the recorder tells them apart."""

    def __deepcopy__(self, memo: Any) -> "Construction":
        return self  # A copy of a layer was made the same way.

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # A model that the program saves must load without the harness.

    def note_state(self, made: Any) -> None:
        self.attributes = plain_attributes(made)
        if isinstance(made, torch.nn.Module):
            with inspecting():
                self.buffers = {
                    name: buffer.detach().to("cpu", copy=True)
                    for name, buffer in made.named_buffers()
                    if buffer.numel() <= _MOST_BUFFER_ELEMENTS and not buffer.is_meta
                }
        if isinstance(made, torch.optim.Optimizer):
            defaults = _plain(getattr(made, "defaults", {})).items()
            self.options = group_options(made)
            self.own_options = [
                dict(each for each in options.items() if each not in defaults) for options in self.options
            ]


_others: dict[int, Construction] = {}


def construction_of(made: Any) -> Construction | None:
    if isinstance(made, torch.nn.Module):
        return vars(made).get(_ATTRIBUTE) or None
    return _others.get(id(made))


def remember(made: Any, construction: Construction) -> None:
    """A module carries its own, so that `copy.deepcopy` passes it on. Other objects are left as they are."""
    if isinstance(made, torch.nn.Module):
        vars(made)[_ATTRIBUTE] = construction
        return
    with contextlib.suppress(TypeError):  # It takes no weak reference.
        weakref.finalize(made, _others.pop, id(made), None)
        _others[id(made)] = construction


def plain_attributes(made: Any) -> dict[str, Any]:
    attributes = _plain(getattr(made, "__dict__", {}))
    return {name: value for name, value in attributes.items() if name[0] != "_" and name != "training"}


def group_options(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [_plain(group) for group in getattr(optimizer, "param_groups", ())]


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return type(value) in SCALARS or (
            type(value) is tuple and all(type(each) in SCALARS for each in value)
        )

    return {name: value for name, value in values.items() if str(name).isidentifier() and is_plain(value)}
