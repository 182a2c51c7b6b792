"""Each optimizer's published rule, and the loop that takes one through a program."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Moments = dict[str, Tensor]
Trajectory = list[list[Tensor]]


@dataclass(frozen=True)
class Options:
    """What a case sets or a package defaults to. A rule reads those that it has."""

    lr: float
    betas: tuple[float, float]
    weight_decay: float
    eps: float = 0.0
    decoupled: bool = True
    maximize: bool = False
    amsgrad: bool = False
    eps_before_correction: bool = False
    """Whether eps is added before the second moment's bias is corrected. Kingma and Ba give both forms."""
    rectify: bool = False
    threshold: float = 5
    """RAdam's paper has 4, and its authors' code 5."""
    degenerated_to_sgd: bool = True
    nesterov: bool = False
    delta: float = 0.1
    wd_ratio: float = 0.1
    counts_by_group: bool = False
    """Whether a step without a gradient counts towards a parameter's t. The papers do not say."""
    near_tie: float = 0.0
    """The relative distance from a sign change or a threshold within which either branch is right."""


Rule = Callable[[Tensor, Tensor, Moments, int, Options], Tensor]


def average(moments: Moments, name: str, value: Tensor, beta: float) -> Tensor:
    moments[name] = beta * moments[name] + (1 - beta) * value
    return moments[name]


def highest(moments: Moments, v: Tensor, o: Options) -> Tensor:
    """Reddi et al. (2018), on the uncorrected moment."""
    moments["highest"] = torch.maximum(moments["highest"], v) if o.amsgrad else v
    return moments["highest"]


def divisor(v: Tensor, t: int, o: Options) -> Tensor:
    root = math.sqrt(1 - o.betas[1] ** t)
    return (v.sqrt() + o.eps) / root if o.eps_before_correction else v.sqrt() / root + o.eps


def descend(w: Tensor, direction: Tensor, o: Options) -> Tensor:
    return w * (1 - o.lr * o.weight_decay) - o.lr * direction


def rectified(w: Tensor, m_hat: Tensor, v: Tensor, t: int, o: Options) -> Tensor:
    """Liu et al. (2020), algorithm 2."""
    beta2 = o.betas[1]
    most = 2 / (1 - beta2) - 1
    rho = most - 2 * t * beta2**t / (1 - beta2**t)
    if rho <= o.threshold:
        return descend(w, m_hat, o) if o.degenerated_to_sgd else w
    r = math.sqrt((rho - 4) / (most - 4) * (rho - 2) / (most - 2) * most / rho)
    return descend(w, r * m_hat / divisor(v, t, replace(o, eps_before_correction=True)), o)


def adam_rule(w: Tensor, g: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    """Kingma and Ba (2015), algorithm 1."""
    m, v = average(moments, "m", g, o.betas[0]), average(moments, "v", g * g, o.betas[1])
    return descend(w, m / (1 - o.betas[0] ** t) / divisor(highest(moments, v, o), t, o), o)


def radam_rule(w: Tensor, g: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    m, v = average(moments, "m", g, o.betas[0]), average(moments, "v", g * g, o.betas[1])
    return rectified(w, m / (1 - o.betas[0] ** t), v, t, o)


def adabelief_rule(w: Tensor, g: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    """Zhuang et al. (2020), algorithm 2."""
    m = average(moments, "m", g, o.betas[0])
    moments["s"] = average(moments, "s", (g - m) ** 2, o.betas[1]) + o.eps
    m_hat, s = m / (1 - o.betas[0] ** t), highest(moments, moments["s"], o)
    return rectified(w, m_hat, s, t, o) if o.rectify else descend(w, m_hat / divisor(s, t, o), o)


def adamp_rule(w: Tensor, g: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    """Heo et al. (2021), algorithm 2, tried on each row and then on the whole tensor."""
    m, v = average(moments, "m", g, o.betas[0]), average(moments, "v", g * g, o.betas[1])
    m = o.betas[0] * m + (1 - o.betas[0]) * g if o.nesterov else m
    direction = m / (1 - o.betas[0] ** t) / divisor(v, t, o)
    for rows in (len(w), 1) if w.dim() > 1 and w.numel() else ():
        ws, gs, ds = (each.reshape(rows, -1) for each in (w, g, direction))
        w_norms, g_norms = ws.norm(dim=1, keepdim=True), gs.norm(dim=1, keepdim=True)
        cosines = (ws * gs).sum(1, keepdim=True) / (w_norms.clamp(min=o.eps) * g_norms.clamp(min=o.eps))
        alignment = float(cosines.abs().max()) * math.sqrt(ws.shape[1])
        if abs(alignment - o.delta) < o.near_tie * (1 + o.delta):
            return w * math.nan
        if alignment < o.delta:
            unit = ws / (w_norms + o.eps)
            tangent = (ds - unit * (unit * ds).sum(1, keepdim=True)).reshape(w.shape)
            return descend(w, tangent, replace(o, weight_decay=o.weight_decay * o.wd_ratio))
    return descend(w, direction, o)


def stable_adamw_rule(w: Tensor, g: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    """Wortsman et al. (2023), algorithm 2."""
    beta1, beta2 = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in o.betas)
    m, v = average(moments, "m", g, beta1), average(moments, "v", g * g, beta2)
    rms = float((g * g / v.clamp(min=o.eps**2)).mean().sqrt())
    return descend(w, m / (v.sqrt() + o.eps), replace(o, lr=o.lr / max(1.0, rms)))


def lion_rule(w: Tensor, g: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    """Chen et al. (2023), algorithm 2. `bulk` is what the momentum would be if nothing cancelled."""
    beta1, beta2 = o.betas
    blend = beta1 * moments["m"] + (1 - beta1) * g
    tied = blend.abs() < o.near_tie * (beta1 * moments["bulk"] + (1 - beta1) * g.abs())
    average(moments, "m", g, beta2)
    average(moments, "bulk", g.abs(), beta2)
    return descend(w, blend.sign().masked_fill(tied, math.nan), o)


def rounding_of(params: Sequence[Tensor]) -> float:
    """The oracle is given widened copies. The case's dtype is the narrowest that holds their values."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if all(torch.equal(param.to(dtype).to(param.dtype), param) for param in params):
            return torch.finfo(dtype).eps
    return torch.finfo(torch.float64).eps


def apply(rule: Rule, param: Tensor, grad: Tensor, moments: Moments, t: int, o: Options) -> Tensor:
    """Only the parameter is rounded to half precision: plain torch is held to float32 moments."""
    w = param.to(torch.promote_types(param.dtype, torch.float32))
    g = -grad.to(w.dtype) if o.maximize else grad.to(w.dtype)
    if not o.decoupled:
        g, o = g + o.weight_decay * w, replace(o, weight_decay=0.0)
    return rule(w, g, moments, t, o).to(param.dtype)


def trajectory(
    rule: Rule,
    params: Sequence[Tensor],
    steps: Sequence[Any],
    groups: Sequence[dict[str, Any]] = (),
    zero_element: bool = False,
    reuse_buffers: bool = False,
    **options: Any,
) -> Trajectory:
    """The parameters after each step. Neither resuming nor reusing buffers may change them."""
    own = [Options(**options, near_tie=16 * rounding_of(params))] * len(params)
    for group in groups:
        for index in group["params"]:
            own[index] = replace(own[index], **{name: group[name] for name in group if name != "params"})
    moments: list[Moments] = [defaultdict(lambda: torch.zeros(())) for _ in params]
    params, counts, history = list(params), [0] * len(params), []
    for step in steps:
        if isinstance(step, dict):
            own = [replace(o, **step) for o in own]
        for index, grad in enumerate(step if isinstance(step, list) else ()):
            counts[index] += grad is not None or own[index].counts_by_group
            if grad is None:
                continue
            if zero_element:
                grad = grad * (torch.arange(grad.numel(), device=grad.device) > 0).view(grad.shape)
            params[index] = apply(rule, params[index], grad, moments[index], counts[index], own[index])
        history.append(list(params))
    return history


# Each needs `lr` by name, so that a case without options waits for the package's defaults.
def adam(lr: float, **args: Any) -> Trajectory:
    return trajectory(adam_rule, lr=lr, **{"decoupled": False, **args})


def adamw(lr: float, **args: Any) -> Trajectory:
    return trajectory(adam_rule, lr=lr, **args)


def fairseq_adam(lr: float, **args: Any) -> Trajectory:
    return trajectory(adam_rule, lr=lr, eps_before_correction=True, **args)


def radam(lr: float, **args: Any) -> Trajectory:
    return trajectory(radam_rule, lr=lr, **args)


def adabelief(lr: float, **args: Any) -> Trajectory:
    return trajectory(adabelief_rule, lr=lr, **args)


def adamp(lr: float, **args: Any) -> Trajectory:
    return trajectory(adamp_rule, lr=lr, **args)


def stable_adamw(lr: float, **args: Any) -> Trajectory:
    return trajectory(stable_adamw_rule, lr=lr, **args)


def lion(lr: float, **args: Any) -> Trajectory:
    return trajectory(lion_rule, lr=lr, **args)
