"""From a case's arguments to those that a package's loss takes, and from its results back."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from harness import Unsupported

from ..calling import strided_like
from ..norms.inputs import wide

OUTPUTS = ("loss", "z_loss", "token_accuracy", "predicted_tokens")


def named(result: Any, options: Mapping[str, Any], shape: Any = None) -> dict[str, Tensor]:
    """The loss and the further outputs that were asked for, out of a tensor, a tuple or a record.

    With `shape`, a result for each row gets back the shape that the targets had before they were flattened.
    """
    if isinstance(result, Tensor):
        result = (result,)
    found = dict(zip(OUTPUTS, result, strict=False)) if isinstance(result, tuple) else vars(result)
    outputs = {name: found.get(name) for name in OUTPUTS if name == "loss" or options.get(f"return_{name}")}
    if shape is not None and len(shape) > 1 and options["reduction"] == "none":
        return {name: each.reshape(shape) for name, each in outputs.items() if each is not None}
    return {name: each for name, each in outputs.items() if each is not None}


def require_rows_of_indices(logits: Tensor, target: Tensor) -> None:
    if logits.dim() != 2 or target.is_floating_point():
        raise Unsupported("it takes a matrix of logits and a class for each row")


def require_a_frozen_teacher(target: Tensor) -> None:
    if target.requires_grad:
        raise Unsupported("it treats the target as a constant")


def distributions(x: Tensor, target: Tensor, from_logits: bool, log_target: bool) -> tuple[Tensor, Tensor]:
    """What a user passes to a divergence, given the logits of both models."""
    if not from_logits:
        return x, target
    # In float32, or what torch's own backward pass loses in half precision would be blamed on the package.
    student = wide(x).log_softmax(-1)
    teacher = wide(target).log_softmax(-1) if log_target else wide(target).softmax(-1)
    return strided_like(student.to(x.dtype), x), strided_like(teacher.to(target.dtype), target)
