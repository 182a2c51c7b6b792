"""AdaBelief, AdamP, StableAdamW and Lion, in plain torch. None of them waits for the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from impl.optim.base import Betas, MomentOptimizer
from impl.optim.coefficients import rectifier
from impl.optim.state import Group, State


class AdaBelief(MomentOptimizer):
    """Zhuang et al. (2020): Adam that divides by the gradient's spread about its running mean.

    `rectify` gives it RAdam's warm-up.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        rectify: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        options |= {"decoupled_weight_decay": decoupled_weight_decay, "rectify": rectify}
        super().__init__(params, options, foreach, capturable, differentiable)

    def update(self, weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
        (beta1, beta2), eps, step = group["betas"], group["eps"], state["step"]
        if group["decoupled_weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            grad = grad.add(weight, alpha=group["weight_decay"])
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        surprise = grad - mean
        spread = state["exp_avg_sq"].mul_(beta2).addcmul_(surprise, surprise, value=1 - beta2).add_(eps)
        if group["amsgrad"]:
            spread = state["max_exp_avg_sq"].clamp_(min=spread)
        size, root = group["lr"] / (1 - beta1**step), math.sqrt(1 - beta2**step)
        if not group["rectify"]:
            weight.addcdiv_(mean, spread.sqrt().add_(eps * root), value=-size * root)
        elif (rectified := rectifier(step, beta2)) is not None:
            weight.addcdiv_(mean, spread.sqrt().add_(eps), value=-size * root * rectified)
        else:
            weight.sub_(mean, alpha=size)


class AdamP(MomentOptimizer):
    """Heo et al. (2021): AdamW that drops the radial part of a scale-invariant weight's update.

    A weight counts as such when its gradient is nearly orthogonal to it, in each row or else as a whole.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options |= {"delta": delta, "wd_ratio": wd_ratio, "nesterov": nesterov}
        super().__init__(params, options, foreach, capturable, differentiable)

    def update(self, weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
        (beta1, beta2), eps, step = group["betas"], group["eps"], state["step"]
        first = state["exp_avg"].lerp_(grad, 1 - beta1)
        second = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["nesterov"]:
            first = first.lerp(grad, 1 - beta1)
        direction = first / second.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
        decay = group["lr"] * group["weight_decay"]
        if weight.dim() > 1 and weight.numel():
            by_row, row_tangent = _tangent(weight, grad, direction, len(weight), group)
            as_whole, whole_tangent = _tangent(weight, grad, direction, 1, group)
            direction = torch.where(by_row, row_tangent, torch.where(as_whole, whole_tangent, direction))
            projected = (by_row | as_whole).to(weight.dtype)
            decay = decay * (1 + projected * (group["wd_ratio"] - 1))
        weight.mul_(1 - decay).sub_(direction, alpha=group["lr"] / (1 - beta1**step))


def _tangent(
    weight: Tensor, grad: Tensor, direction: Tensor, rows: int, group: Group
) -> tuple[Tensor, Tensor]:
    """Whether every row's gradient is nearly orthogonal to it, and `direction` without its radial parts."""
    w, g, d = (tensor.reshape(rows, -1) for tensor in (weight, grad, direction))
    cosines = torch.cosine_similarity(w, g, dim=1, eps=group["eps"]).abs()
    unit = w / (w.norm(dim=1, keepdim=True) + group["eps"])
    tangent = d - unit * (unit * d).sum(1, keepdim=True)
    return cosines.max() < group["delta"] / math.sqrt(w.shape[1]), tangent.view(weight.shape)


class StableAdamW(MomentOptimizer):
    """Wortsman et al. (2023): AdamW that slows a tensor down while its second moment is out of date."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options, foreach, capturable, differentiable)

    def update(self, weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
        # The bias corrections are in the rates, so the moments are kept unbiased.
        rate1, rate2 = ((1 - beta) / (1 - beta ** state["step"]) for beta in group["betas"])
        squares = grad.square()
        first, second = state["exp_avg"].lerp_(grad, rate1), state["exp_avg_sq"].lerp_(squares, rate2)
        staleness = squares.div_(second.clamp(min=group["eps"] ** 2)).mean().sqrt_()
        lr = group["lr"] / staleness.clamp_(min=1)
        weight.mul_(1 - lr * group["weight_decay"]).addcdiv_(first * -lr, second.sqrt().add_(group["eps"]))


class Lion(MomentOptimizer):
    """Chen et al. (2023): steps by the sign of a blend of the momentum and the gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, options, foreach, capturable, differentiable)

    def moments(self, group: Group) -> Sequence[str]:
        return ("exp_avg",)

    def update(self, weight: Tensor, grad: Tensor, state: State, group: Group) -> None:
        beta1, beta2 = group["betas"]
        direction = state["exp_avg"].lerp(grad, 1 - beta1).sign_()
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        state["exp_avg"].lerp_(grad, 1 - beta2)
