"""An optimizer's first steps, as the arguments of one call."""

import dataclasses
from typing import Any

import torch

from harness.recording import names
from harness.recording.capture import Capture, Unrecordable
from harness.recording.construction import Construction, group_options
from harness.recording.line_trace import LineTrace
from harness.recording.model import Invocation
from harness.suite.op import Args

STEPS = 8
"""Enough for the rules that change after a few, as RAdam's does at the sixth."""
_MOST_PARAMETERS = 3
"""Of each group."""
_MOST_GROUPS = 4


class OptimizerRun:
    def __init__(
        self, module: str, optimizer: torch.optim.Optimizer, construction: Construction, place: names.Place
    ) -> None:
        if not names.defined_in(module, type(optimizer)):
            raise Unrecordable(
                f"it is called on a {type(optimizer).__name__}, which is not the package's class"
            )
        self.place = place
        self.number: int | None = None
        self.trace = LineTrace(module)
        self.capture = Capture(module, place.file)
        self.capture.takes_gradients = False
        self.op = self.capture.path_of(type(optimizer), construction.place.file)
        self._parameters = _chosen(optimizer)
        self._options = construction.options
        self._gradients: dict[str, torch.Tensor] = {}
        self._changed: dict[str, Any] = {}
        # The parameters are its first argument, and are recorded by group instead.
        if construction.args:
            without = dataclasses.replace(construction, args=(None, *construction.args[1:]))
        else:
            without = dataclasses.replace(construction, kwargs=construction.kwargs | {"params": None})
        self._args: Args = {
            "params": {
                name: self.capture.tensor(parameter, f"params.{name}", strided=False)
                for name, parameter in self._parameters.items()
            },
            "groups": construction.own_options[:_MOST_GROUPS],
            "steps": [],
            "self": self.capture.object(optimizer, without, "self"),
        }

    @property
    def is_complete(self) -> bool:
        return len(self._args["steps"]) == STEPS

    def note_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Before the step, which may overwrite them. So too for what a scheduler changed since the last."""
        self._gradients = {
            name: each.grad.detach().clone()
            for name, each in self._parameters.items()
            if each.grad is not None
        }
        self._changed = {}
        for index, (before, now) in enumerate(
            zip(self._options[:_MOST_GROUPS], group_options(optimizer), strict=False)
        ):
            changed = {name: value for name, value in now.items() if before.get(name) != value}
            if changed:
                self._changed[str(index)] = changed

    def stepped(self, optimizer: torch.optim.Optimizer) -> Args:
        """The call's arguments so far."""
        prefix = f"steps.{len(self._args['steps'])}.gradients."
        gradients = {name: self.capture.tensor(each, prefix + name) for name, each in self._gradients.items()}
        self._args["steps"].append({"gradients": gradients, "options": self._changed})
        self._options = group_options(optimizer)
        args = self.capture.finish(self._args, Invocation(0, self.op, is_optimizer=True))
        if self.is_complete:
            self._gradients = {}
            self.capture.tensors.clear()
        return args


def _chosen(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """By `group.index`: one of each rank, since rules tell matrices from vectors, and then others."""
    chosen = {}
    for number, group in enumerate(optimizer.param_groups[:_MOST_GROUPS]):
        parameters = [each for each in group["params"] if each.requires_grad] or group["params"]
        first_of_rank = {each.dim(): each for each in reversed(parameters)}
        ordered = {id(each): each for each in (*first_of_rank.values(), *parameters)}
        for index, parameter in enumerate(list(ordered.values())[:_MOST_PARAMETERS]):
            chosen[f"{number}.{index}"] = parameter
    return chosen
