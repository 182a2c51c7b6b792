"""One call of a function, a method or an `autograd.Function`, as an op's name and arguments."""

from typing import Any

import torch

from harness.recording import names, option_variants
from harness.recording.capture import Capture, Unrecordable, dtype_name, named_arguments
from harness.recording.construction import construction_of
from harness.recording.interception import Callee
from harness.recording.model import Invocation, Use
from harness.suite.op import Args


def capture_call(
    callee: Callee, capture: Capture, place: names.Place, args: Any, kwargs: Any
) -> tuple[str, Args]:
    made = None
    if callee.takes_self:
        made, *args = args
        path = _class_path(made, capture)
    else:
        path = capture.path_of(callee.named)
    by_package = names.is_in_package(capture.module, place.file)
    capture.uses.append(
        Use(path, str(place), (len(args), tuple(kwargs)), callee.method or None, by_package=by_package)
    )

    positional = positional_names(callee, args)
    captured = capture.arguments(dict(zip(positional, args, strict=True)) | kwargs)
    invocation = Invocation(0, path, positional=positional, no_grad=not torch.is_grad_enabled())
    if callee.method != "apply":  # That takes no keywords.
        invocation.defaults = option_variants.left_out(callee.function, captured)
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            invocation.autocast = dtype_name(torch.get_autocast_dtype(device))

    op = path
    if callee.takes_self:
        captured["self"] = capture.value(made, "self")
        invocation.method = callee.method
        if callee.method not in ("forward", "__call__"):
            op = f"{path}.{callee.method}"
    elif callee.method:
        invocation.path = f"{path}.{callee.method}"
    return op, capture.finish(captured, invocation)


def _class_path(made: Any, capture: Capture) -> str:
    if not names.defined_in(capture.module, type(made)):
        raise Unrecordable(f"it is called on a {type(made).__name__}, which is not the package's class")
    construction = construction_of(made)
    return capture.path_of(type(made), construction.place.file if construction else "")


def positional_names(callee: Callee, args: Any) -> list[str]:
    if callee.method == "apply" and not callee.takes_self:
        takes_context = callee.named.setup_context is torch.autograd.Function.setup_context
        return named_arguments(callee.named.forward, args, skip=takes_context)
    return named_arguments(callee.function, args, skip=callee.takes_self)
