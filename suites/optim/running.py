"""Takes any `torch.optim.Optimizer` class through a program, as a training loop would."""

import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness import Args, Defaulted, Unsupported

Call = Callable[[], Any]

SPELLINGS = {
    "decoupled": ("decoupled_weight_decay", "weight_decouple"),
    "amsgrad": ("amsgrad", "ams_bound"),
    "threshold": ("n_sma_threshold",),
}
OPTIONS = "lr betas eps weight_decay maximize rectify degenerated_to_sgd nesterov delta wd_ratio"
WARM_UP = 6
"""Steps before one is timed, so that RAdam is past its cheaper first five."""


def spelled(kind: type, options: Args, built_in: Args) -> tuple[Args, Args]:
    """The options by the names that this class has for them, and its defaults by the oracle's names."""
    taken = inspect.signature(kind).parameters
    spellings = {name: (name,) for name in OPTIONS.split()} | SPELLINGS
    names = {name: theirs for name, each in spellings.items() for theirs in each if theirs in taken}
    for name, value in options.items():
        # Passing it anyway would prove nothing, since many classes swallow unknown keywords.
        if name not in names and built_in.get(name) != value:
            raise Unsupported(f"it has no {name}={value}")
    keywords = {names[name]: value for name, value in options.items() if name in names}
    return keywords, built_in | {name: taken[theirs].default for name, theirs in names.items()}


def give_gradients(params: Sequence[Tensor], grads: Sequence[Any], zero_element: bool, reuse: bool) -> None:
    for param, grad in zip(params, grads, strict=True):
        if grad is not None and zero_element:
            grad = grad.clone()
            grad[(0,) * grad.dim()] = 0
        if grad is not None and reuse:
            grad = grad.clone() if param.grad is None else param.grad.copy_(grad)
        param.grad = grad


def resumed(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> torch.optim.Optimizer:
    checkpoint = io.BytesIO()
    torch.save(old.state_dict(), checkpoint)
    checkpoint.seek(0)
    new.load_state_dict(torch.load(checkpoint))
    return new


def run_program(
    kind: type,
    params: Sequence[Tensor],
    steps: Sequence[Any],
    groups: Sequence[Args] = (),
    zero_element: bool = False,
    reuse_buffers: bool = False,
    record: bool = True,
    built_in: Args | None = None,
    keywords: Args | None = None,
    **options: Any,
) -> Call:
    """`built_in` holds the options that the class offers no choice of; `keywords` go to it as they are."""
    given, defaults = spelled(kind, options, built_in or {})
    leaves = [torch.nn.Parameter(param) for param in params]

    def build() -> torch.optim.Optimizer:
        sets = [{**group, "params": [leaves[index] for index in group["params"]]} for group in groups]
        return kind(sets or leaves, **given, **(keywords or {}))

    if not record:
        timed = build()
        give_gradients(leaves, steps[0], False, False)
        for _ in range(WARM_UP):
            timed.step()
        return timed.step

    def run() -> Defaulted:
        optimizer, history = build(), []
        for step in steps:
            if step == "resume":
                optimizer = resumed(optimizer, build())
            elif isinstance(step, dict):
                for group in optimizer.param_groups:
                    group.update(step)
            else:
                give_gradients(leaves, step, zero_element, reuse_buffers)
                optimizer.step()
            history.append([leaf.detach().clone() for leaf in leaves])
        # Where the count is kept matters only to a parameter that misses a step.
        if any(grad is None for step in steps if isinstance(step, list) for grad in step):
            defaults["counts_by_group"] = "step" in optimizer.param_groups[0]
        return Defaulted(history, defaults)

    return run
