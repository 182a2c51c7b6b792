"""The operators in `torch.ops` that belong to a package. Calling one is a call into the package."""

import inspect
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

PREFIX = "torch.ops."
KINDS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
_of_extensions: set[str] = set()


def claim(namespaces: set[str]) -> None:
    """For an extension of the release, which has or will have operators there."""
    _of_extensions.update(namespaces - {"aten"})


def belongs_to(module: str, operator: Any) -> bool:
    """By its extension, its Python function, or the custom of naming a namespace for its package."""
    top = module.partition(".")[0]
    namespace, name = str(operator).split(".")[:2]
    definition = OPDEFS.get(f"{namespace}::{name}")
    if definition:
        return f"{function_of(definition).__module__}.".startswith(f"{top}.")
    return namespace in _of_extensions or f"{namespace.lstrip('_')}_".startswith(f"{top}_")


def function_of(definition: CustomOpDef) -> Any:
    """The one that was decorated. `triton_op` registers a wrapper of torch's own around it."""
    function = definition._init_fn
    if function.__module__ == "torch._library.triton":
        return inspect.getclosurevars(function).nonlocals["fn"]
    return function


def at(path: str) -> Any:
    """None if there is none."""
    found: Any = torch.ops
    for name in path.removeprefix(PREFIX).split("."):
        found = None if name.startswith("__") else getattr(found, name, None)
    return found if isinstance(found, KINDS) else None
