"""Whether a release still has the names that a program uses, and takes their arguments."""

import inspect
from typing import Any

import torch

from harness.common.errors import first_line
from harness.recording import names
from harness.recording.model import Use


def problem_with(module: str, use: Use) -> str:
    """Empty if there is none."""
    try:
        found = names.resolve(module, use.path)
    except names.Missing:
        return "was removed"
    except Exception as error:
        return f"no longer imports ({type(error).__name__}: {first_line(str(error))})"[:300]
    if use.arguments is None:
        return ""
    count, keywords = use.arguments
    function: Any = found
    if use.method == "apply" and isinstance(found, type) and issubclass(found, torch.autograd.Function):
        function = found.forward
        count += found.setup_context is torch.autograd.Function.setup_context  # The context.
    elif use.method:
        function = getattr(found, use.method, None)
        count += 1
    if not callable(function):
        return f"lost its method `{use.method}`" if use.method else "can no longer be called"
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""  # Making the call will tell.
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return f"no longer takes this call ({error})"
    return ""
