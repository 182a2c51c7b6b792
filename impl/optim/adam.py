"""Adam, AdamW, fairseq's Adam and RAdam, each with a torch path and a fused one."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from impl.dispatch import has_triton, use_kernels
from impl.optim.base import Betas, Entry, MomentOptimizer
from impl.optim.coefficients import Coefficients, rectifier
from impl.optim.state import Group, State

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A subclass, such as a sharded tensor, need not hold its elements at its own address.
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def _takes_kernels(param: Tensor, grad: Tensor, group: Group) -> bool:
    return (
        group["fused"] is not False
        and param.dtype in _KERNEL_DTYPES
        and grad.dtype in _KERNEL_DTYPES
        and type(param) in _PLAIN_TENSORS
        and type(grad) in _PLAIN_TENSORS
        and use_kernels(param)
    )


class FusibleOptimizer(MomentOptimizer):
    """An optimizer whose step is a `Coefficients`.

    `fused=None` takes the Triton kernel for the parameters that it can serve, True insists on it, and False
    never takes it. `fp16_stats` keeps the moments in float16 with a scale for each tensor, and needs it.
    """

    later_options = ("amsgrad", "maximize", "decoupled_weight_decay")

    def coefficients(self, group: Group, step: int) -> Coefficients:
        """Adam's. Both bias corrections are folded into the size of the step and into eps."""
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        decoupled, root = group["decoupled_weight_decay"], math.sqrt(1 - beta2**step)
        return Coefficients(
            sign=-1.0 if group["maximize"] else 1.0,
            l2=0.0 if decoupled else decay,
            beta1=beta1,
            beta2=beta2,
            shrink=1 - lr * decay if decoupled else 1.0,
            size=lr * root / (1 - beta1**step),
            eps=group["eps"] * root,
        )

    def check_options(self, group: Group) -> None:
        super().check_options(group)
        if group["fused"] and group.get("foreach"):
            raise RuntimeError("fused=True and foreach=True exclude each other, as in torch.optim")
        if group["fp16_stats"] and (group["fused"] is False or group.get("amsgrad")):
            raise ValueError("fp16_stats=True goes with neither fused=False nor amsgrad=True")

    def check_step(self, param: Tensor, grad: Tensor, group: Group) -> None:
        super().check_step(param, grad, group)
        if (group["fused"] or group["fp16_stats"]) and not _takes_kernels(param, grad, group):
            raise RuntimeError(
                "fused=True and fp16_stats=True need Triton and float32, float16 or bfloat16 CUDA tensors; "
                + (f"got {param.dtype} on {param.device}" if has_triton() else "Triton is not installed")
            )

    def update_group(self, entries: list[Entry], group: Group) -> None:
        paths: dict[bool, list[Entry]] = {False: [], True: []}
        for entry in entries:
            paths[_takes_kernels(entry[0], entry[1], group)].append(entry)
        if paths[True]:
            from impl.optim.kernels.launching import update_all

            update_all(
                paths[True],
                self.moments(group),
                group["fp16_stats"],
                lambda step: self.coefficients(group, step),
            )
        super().update_group(paths[False], group)

    def update(self, weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
        rule = self.coefficients(group, state["step"])
        if rule.sign < 0:
            grad = -grad
        if rule.l2:
            grad = grad.add(weight, alpha=rule.l2)
        first = state["exp_avg"].lerp_(grad, 1 - rule.beta1)
        second = state["exp_avg_sq"].mul_(rule.beta2).addcmul_(grad, grad, value=1 - rule.beta2)
        if group.get("amsgrad"):
            second = state["max_exp_avg_sq"].clamp_(min=second)
        if rule.shrink != 1:
            weight.mul_(rule.shrink)
        if rule.adaptive:
            weight.addcdiv_(first, second.sqrt().add_(rule.eps), value=-rule.size)
        else:
            weight.sub_(first, alpha=rule.size)


class Adam(FusibleOptimizer):
    """Kingma and Ba (2015). Weight decay is added to the gradient, unless it is decoupled."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        fp16_stats: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        options |= {"decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}
        kernel_options = {"fused": fused, "fp16_stats": fp16_stats}
        super().__init__(params, {**options, **kernel_options}, foreach, capturable, differentiable)


class AdamW(Adam):
    """Loshchilov and Hutter (2019): each step shrinks the weights by lr times the weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        fp16_stats: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            fp16_stats=fp16_stats,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, an AdamW stays one when it loads a checkpoint of Adam."""
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class FairseqAdam(AdamW):
    """AdamW with eps added before the second moment's bias correction, which makes it larger at first."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        fp16_stats: bool = False,
    ) -> None:
        """As in fairseq, there is no weight decay by default."""
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            fp16_stats=fp16_stats,
        )

    def coefficients(self, group: Group, step: int) -> Coefficients:
        return replace(super().coefficients(group, step), eps=float(group["eps"]))


class RAdam(FusibleOptimizer):
    """Liu et al. (2020). The first steps are SGD with momentum or, without `degenerated_to_sgd`, none."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        degenerated_to_sgd: bool = True,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        fp16_stats: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        options |= {
            "decoupled_weight_decay": decoupled_weight_decay,
            "degenerated_to_sgd": degenerated_to_sgd,
        }
        kernel_options = {"fused": fused, "fp16_stats": fp16_stats}
        super().__init__(params, {**options, **kernel_options}, foreach, capturable, differentiable)

    def coefficients(self, group: Group, step: int) -> Coefficients:
        adam = super().coefficients(group, step)
        if (rectified := rectifier(step, adam.beta2)) is not None:
            return replace(adam, size=adam.size * rectified, eps=float(group["eps"]))
        if group["degenerated_to_sgd"]:
            return replace(adam, size=float(group["lr"]) / (1 - adam.beta1**step), adaptive=False)
        return replace(adam, size=0.0, shrink=1.0, adaptive=False)
