"""What all the optimizers share: checked options, the loop over groups, and lossless checkpoints."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from impl.optim.state import Group, State, fill_in, restored, wide_dtype

Betas = tuple[float | Tensor, float | Tensor]
Entry = tuple[Tensor, Tensor, State]
"""A parameter, its gradient and its state."""

# These say how a machine computes and not what, so a checkpoint does not override them.
_MACHINE_OPTIONS = ("fused", "fp16_stats", "foreach", "capturable", "differentiable")
# Options of torch's optimizers that must be false here, and why.
_UNSUPPORTED = {
    "capturable": "step counts are kept on the host, so step() cannot be captured in a CUDA graph",
    "differentiable": "autograd cannot record a step that is taken in place or by a kernel",
}


class MomentOptimizer(torch.optim.Optimizer):
    """Steps are counted for each parameter, so one without a gradient is left exactly as it was."""

    later_options: tuple[str, ...] = ()
    """Options that torch gained over time. A checkpoint without one was trained with it off."""

    def __init__(
        self,
        params: ParamsT,
        options: Group,
        foreach: bool | None,
        capturable: bool,
        differentiable: bool,
    ) -> None:
        """torch's `foreach` only chooses between implementations of one rule, so either value is served."""
        machine = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, {**options, **machine})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs on unpickling and on loading a checkpoint, either of which may predate an option."""
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            options.setdefault("foreach", None)
            options.setdefault("capturable", False)
            options.setdefault("differentiable", False)

    def moments(self, group: Group) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])

    def update(self, weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
        """Step `weight` and the moments in place. All are float32 or better; `grad` is only to be read."""
        raise NotImplementedError

    def update_group(self, entries: list[Entry], group: Group) -> None:
        if not entries:
            return
        # As in torch, lr and the betas may be tensors. Each is read once, since that may wait for a device.
        group = {**group, "lr": float(group["lr"]), "betas": tuple(map(float, group["betas"]))}
        for param, grad, state in entries:
            weight = param.to(wide_dtype(param))
            self.update(weight, grad.to(weight.dtype), state, group)
            if weight is not param:
                param.copy_(weight)

    def check_options(self, group: Group) -> None:
        for name, reason in _UNSUPPORTED.items():
            if group.get(name):
                raise ValueError(f"{name}=True: {reason}; pass {name}=False, or use torch.optim")
        for value in (group["lr"], *group["betas"]):
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"lr and each beta must be one number, not a tensor of {value.numel()}")
        for name in ("lr", "eps", "weight_decay", "delta", "wd_ratio"):
            if not 0 <= group.get(name, 0) < math.inf:
                raise ValueError(f"{name}={group[name]!r}: give a finite number that is 0 or more")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas={group['betas']!r}: give two numbers from 0 up to, but not including, 1")

    def check_step(self, param: Tensor, grad: Tensor, group: Group) -> None:
        if grad.layout != torch.strided:
            raise RuntimeError(f"{type(self).__name__} takes no sparse gradients; use torch.optim.SparseAdam")

    def add_param_group(self, param_group: Group) -> None:
        self.check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)
        params = param_group["params"]
        if len(set(params)) < len(params) or not all(param.is_floating_point() for param in params):
            self.param_groups.pop()
            raise ValueError(f"{type(self).__name__} takes real floating-point parameters, each of them once")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [
            (group, [(param, grad) for param in group["params"] if (grad := param.grad) is not None])
            for group in self.param_groups
        ]
        for group, pairs in work:  # First, so that a refused step changes nothing.
            for param, grad in pairs:
                self.check_step(param, grad, group)
        with torch.no_grad():
            for group, pairs in work:
                moments, fp16_stats = self.moments(group), group.get("fp16_stats", False)
                entries = [(param, grad, self.state[param]) for param, grad in pairs]
                for param, _, state in entries:
                    fill_in(state, param, moments, fp16_stats)
                    state["step"] = state.get("step", 0) + 1
                self.update_group(entries, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round each moment to its parameter's dtype, so the moments go around it.

        They do so in hooks, which puts them after the user's own pre-hooks and before the post-hooks.
        """
        states: dict[Tensor, State] = {}

        def take_out(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [[len(g["params"]) for g in each] for each in (saved["param_groups"], self.param_groups)]
            if sizes[0] != sizes[1]:
                raise ValueError(f"the checkpoint's groups hold {sizes[0]} parameters, and these {sizes[1]}")
            groups = []
            for theirs, ours in zip(saved["param_groups"], self.param_groups, strict=True):
                kept = {name: ours[name] for name in _MACHINE_OPTIONS if name in ours}
                switched_off = {name: False for name in self.later_options if name in self.defaults}
                groups.append({**self.defaults, **switched_off, **theirs, **kept})
                self.check_options(groups[-1])
                for key, param in zip(theirs["params"], ours["params"], strict=True):
                    if key in saved["state"]:
                        states[param] = restored(saved["state"][key], param, ours.get("fp16_stats", False))
            # State that belongs to no parameter, such as a wrapper's, goes through torch as it is.
            keys = {key for group in groups for key in group["params"]}
            others = {key: value for key, value in saved["state"].items() if key not in keys}
            return {"state": others, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
