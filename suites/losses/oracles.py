"""The losses by their definitions.

An option such as `in_place` says how a package should work and not what the result is. Those go to `**how`.
"""

from typing import Any

import torch
from torch import Tensor

from ..norms.inputs import wide


def log_probabilities(logits: Tensor) -> Tensor:
    centred = wide(logits) - wide(logits).detach().amax(-1, keepdim=True)
    return centred - centred.exp().sum(-1, keepdim=True).log()


def reduced(losses: Tensor, counted: Tensor, shares: Tensor, reduction: str) -> Tensor:
    """A mean divides by the sum of the counted rows' shares. Over no rows it is NaN, and so unspecified."""
    losses = losses.where(counted, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / shares.where(counted, 0).sum()


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    reduction: str = "mean",
    ignore_index: int = -100,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    use_token_scaling: bool = False,
    masked: int = 0,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: str | None = None,
    **how: Any,
) -> dict[str, Tensor]:
    scores = wide(logits) * logit_scale
    if scores.dim() > 2:  # As in torch, the classes are dimension 1.
        scores = scores.movedim(1, -1)
        target = target.movedim(1, -1) if target.is_floating_point() else target
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    classes = torch.arange(scores.shape[-1], device=scores.device)
    scores = scores.where(classes >= masked, -torch.inf)
    log_p = log_probabilities(scores)
    weights = scores.new_ones(len(classes)) if class_weight is None else wide(class_weight)
    ones = scores.new_ones(scores.shape[:-1])

    if target.is_floating_point():
        wanted = wide(target)
        counted = ones.bool()
        shares = ones
        losses = -(wanted * weights * log_p).sum(-1)
    else:
        wanted = target[..., None] == classes
        counted = target != ignore_index
        shares = (wanted * weights).sum(-1)
        losses = -shares * log_p.where(wanted, 0).sum(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (weights * log_p).mean(-1)
    z_losses = lse_square_scale * scores.logsumexp(-1).square() if lse_square_scale else 0 * ones
    if use_token_scaling:
        confidence = (wanted * log_p.exp()).sum(-1).detach()
        losses = confidence * losses
        z_losses = confidence * z_losses

    dtype = scores.dtype if loss_dtype == "float32" else logits.dtype
    z_loss = reduced(z_losses, counted, ones, reduction)
    result = {"loss": (reduced(losses, counted, shares, reduction) + z_loss).to(dtype)}
    if return_z_loss:
        result["z_loss"] = z_loss.detach().to(dtype)
    if return_token_accuracy:
        hits = (scores.argmax(-1) == target).to(scores.dtype)
        result["token_accuracy"] = reduced(hits, counted, ones, "none" if reduction == "none" else "mean")
    if return_predicted_tokens:
        result["predicted_tokens"] = scores.argmax(-1).where(counted, -1)
    return result


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    shift: bool = False,
    l2_penalty: float = 0.0,
    **options: Any,
) -> dict[str, Tensor]:
    if shift:
        x = x[..., :-1, :]
        target = target[..., 1:]
    logits = x @ weight.mT if bias is None else x @ weight.mT + bias
    rows = logits.flatten(0, -2)
    result = cross_entropy(rows, target.flatten(), loss_dtype="float32", **options)
    if l2_penalty:  # L2Warp pulls each row's largest logit towards zero, and leaves the loss's value alone.
        penalty = l2_penalty / 2 * wide(rows).max(-1).values.square().mean()
        result["loss"] = result["loss"] + (penalty - penalty.detach())
    return {name: each.reshape(target.shape) if each.dim() else each for name, each in result.items()}


def normalised(x: Tensor, head: Tensor | None, temperature: float) -> Tensor:
    logits = x if head is None else x @ head.mT
    return log_probabilities(wide(logits) / temperature)


def with_its_rounding(log_p: Tensor) -> Tensor:
    """Computed log-probabilities, with every other class's off by a rounding or two, as in any kernel.

    Near the uniform distribution a divergence is what is left of terms of size log(n), and is mostly their
    rounding. Perturbing the logits does not move such terms, and this oracle's own roundings can cancel by
    luck. These cannot. In float64, which gives the truth, they are below anything that is judged.
    """
    every_other = torch.arange(log_p.shape[-1], device=log_p.device) % 2
    return log_p + (log_p * every_other * torch.finfo(log_p.dtype).eps * 2).detach()


def with_its_gradient_s_rounding(log_q: Tensor) -> Tensor:
    """The same values. Their gradient, which becomes a difference of two probabilities, is off likewise.

    In half precision near the uniform distribution, this oracle's own probabilities round to equal numbers.
    """
    every_other = torch.arange(log_q.shape[-1], device=log_q.device) % 2
    zero = log_q - log_q.detach()
    return log_q + zero * every_other * torch.finfo(log_q.dtype).eps * 2


def kl_div(
    x: Tensor,
    target: Tensor,
    reduction: str,
    log_target: bool = False,
    eps: float = 0.0,
    from_logits: bool = False,
    head: Tensor | None = None,
    target_head: Tensor | None = None,
    temperature: float = 1.0,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    **how: Any,
) -> Tensor:
    if from_logits:
        # Both are rounded to the case's dtype, as those that a package is given are.
        log_p = with_its_rounding(normalised(target, target_head, temperature))
        target = (log_p if log_target else log_p.exp()).to(x.dtype)
        x = with_its_gradient_s_rounding(normalised(x, head, temperature)).to(x.dtype)
    log_q = wide(x)
    if log_target:
        terms = wide(target).exp() * (wide(target) - log_q)
    else:
        p = wide(target)
        terms = p * (p.clamp(min=eps).where(p > 0, 1).log() - log_q)
    if labels is None:
        rows: Tensor | int = len(terms)
    else:
        terms = terms.where((labels != ignore_index)[:, None], 0)
        rows = (labels != ignore_index).sum()
    if reduction == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if reduction == "batchmean":
        return terms.sum() / rows
    return terms.sum() / (rows * terms.shape[1:].numel())


def jsd(
    x: Tensor,
    target: Tensor,
    beta: float = 0.5,
    from_logits: bool = False,
    head: Tensor | None = None,
    target_head: Tensor | None = None,
    temperature: float = 1.0,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    **how: Any,
) -> Tensor:
    dtype = x.dtype
    if from_logits:
        target = with_its_rounding(normalised(target, target_head, temperature)).to(dtype)
        x = with_its_gradient_s_rounding(normalised(x, head, temperature)).to(dtype)
    log_p = wide(target)
    log_q = wide(x)
    # At each end the formula gives zero, and by convention the loss is a KL divergence there.
    if beta == 0:
        terms = log_p.exp() * (log_p - log_q)
    elif beta == 1:
        terms = log_q.exp() * (log_q - log_p)
    else:
        larger = torch.maximum(log_p, log_q).detach()
        log_m = larger + (beta * (log_p - larger).exp() + (1 - beta) * (log_q - larger).exp()).log()
        log_m = with_its_rounding(log_m)
        terms = beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)
    losses = terms.sum(-1)
    ones = torch.ones_like(losses)
    counted = ones.bool() if labels is None else labels != ignore_index
    return reduced(losses, counted, ones, "mean").to(dtype if head is None else losses.dtype)
