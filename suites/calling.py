"""What the bindings of the losses, the activations and the positions do before they call a package."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from harness import Unsupported

Call = Callable[[], Any]


def with_options(function: Any, /, *args: Any, **options: Any) -> Call:
    """The call of a function, a class or an autograd function, to be made later.

    An option that the signature lacks is left out if it is None, and is otherwise `Unsupported`.
    """
    is_autograd = isinstance(function, type) and hasattr(function, "backward")
    parameters = inspect.signature(function.forward if is_autograd else function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    given = {}
    for name, value in options.items():
        if name in parameters or (takes_any and value is not None):
            given[name] = value
        elif value is not None:
            raise Unsupported(f"it has no option `{name}`")
    if not is_autograd:
        return functools.partial(function, *args, **given)

    # `apply` takes no keywords, so the options go by position, with the defaults of those between them.
    positional = list(args)
    for parameter in [each for each in parameters.values() if each.name != "ctx"][len(args) :]:
        if not given:
            break
        if parameter.name not in given and parameter.default is parameter.empty:
            raise TypeError(f"{function.__name__} needs the argument `{parameter.name}`")
        positional.append(given.pop(parameter.name, parameter.default))
    return functools.partial(function.apply, *positional)


def renamed(options: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """The options under a package's own names for them."""
    return {names.get(name, name): value for name, value in options.items()}


def torch_dtype(name: str | None) -> torch.dtype | None:
    return None if name is None else getattr(torch, name)


def with_mask(logits: Tensor, masked: int) -> Tensor:
    """The first `masked` columns at minus infinity, as a causal mask or a banned token leaves them."""
    if not masked:
        return logits
    return logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) < masked, -torch.inf)


def strided_like(derived: Tensor, source: Tensor) -> Tensor:
    """A tensor that a binding computes is contiguous, which would hide the case's layout from the package."""
    if source.is_contiguous() or derived.dim() < 2:
        return derived
    return derived.mT.contiguous().mT


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    return strided_like(torch.cat([left, right], -1), left)
