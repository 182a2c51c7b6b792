"""Cross entropy of logits, and of hidden states with their projection."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from impl.precision import at_least_float32

_REDUCTIONS = ("mean", "sum", "none")


class CrossEntropyResult(NamedTuple):
    """What is returned once more than the loss is asked for. Only the loss has a gradient."""

    loss: Tensor
    z_loss: Tensor | None
    token_accuracy: Tensor | None
    predicted_tokens: Tensor | None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    use_token_scaling: bool = False,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
) -> Tensor | CrossEntropyResult:
    """torch's cross entropy, with its shapes and targets, of softcap * tanh(logit_scale * logits / softcap).

    Each row adds the z-loss, `lse_square_scale` times its squared log-sum-exp. With `use_token_scaling` a
    row's loss is multiplied by the probability of its target, which is held constant.
    A mean over no rows is 0.
    """
    class_dim = min(1, logits.dim() - 1)
    _check_options(reduction, label_smoothing, softcap)
    _check_tensors(logits, target, class_weight, class_dim, ignore_index)
    scores = at_least_float32(logits).movedim(class_dim, -1) * logit_scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    log_p = scores.log_softmax(-1)
    weights = scores.new_ones(scores.shape[-1]) if class_weight is None else class_weight.to(scores.dtype)

    if target.is_floating_point():
        if use_token_scaling or return_token_accuracy:
            raise ValueError("use_token_scaling and return_token_accuracy need class indices as targets")
        losses = -(target.movedim(class_dim, -1) * weights * log_p).sum(-1)
        counted = torch.ones_like(losses, dtype=torch.bool)
        total_weight = counted.sum()
    else:
        counted = target != ignore_index
        index = target.long().where(counted, 0)
        target_log_p = log_p.gather(-1, index[..., None]).squeeze(-1)
        losses = -weights[index] * target_log_p
        total_weight = weights[index].where(counted, 0).sum()
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (weights * log_p).mean(-1)
    z_losses = torch.zeros_like(losses)
    if lse_square_scale:
        z_losses = lse_square_scale * scores.logsumexp(-1).square()
    if use_token_scaling:
        confidence = target_log_p.detach().exp()
        losses = losses * confidence
        z_losses = z_losses * confidence

    dtype = loss_dtype or logits.dtype
    z_loss = _reduce(z_losses, counted, counted.sum(), reduction)
    loss = (_reduce(losses, counted, total_weight, reduction) + z_loss).to(dtype)
    if not (return_z_loss or return_token_accuracy or return_predicted_tokens):
        return loss

    predicted = scores.argmax(-1).where(counted, -1)
    accuracy = None
    if return_token_accuracy:
        hits = (predicted == target).to(scores.dtype)
        accuracy = _reduce(hits, counted, counted.sum(), "none" if reduction == "none" else "mean")
    return CrossEntropyResult(
        loss,
        z_loss.detach().to(dtype) if return_z_loss else None,
        accuracy,
        predicted if return_predicted_tokens else None,
    )


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    shift: bool = False,
    l2_penalty: float = 0.0,
    **options: Any,
) -> Tensor | CrossEntropyResult:
    """`cross_entropy` of x @ weight.T + bias, for `x` of (..., width). The loss is float32 or wider.

    With `shift`, each position predicts the next one's target. `l2_penalty` adds the gradient, and not the
    value, of half its product with the mean square of each row's largest logit.
    """
    if x.dim() < 2 or x.shape[:-1] != target.shape:
        raise ValueError(f"x is {list(x.shape)} and target is {list(target.shape)}; give one for each row")
    if shift:
        x = x[..., :-1, :]
        target = target[..., 1:]
    logits = at_least_float32(F.linear(x, weight, bias))
    result = cross_entropy(logits.movedim(-1, 1), target, **options)
    if not l2_penalty:
        return result
    penalty = l2_penalty / 2 * logits.max(-1).values.square().mean()
    gradient_only = penalty - penalty.detach()
    if isinstance(result, Tensor):
        return result + gradient_only
    return result._replace(loss=result.loss + gradient_only)


def _reduce(values: Tensor, counted: Tensor, divisor: Tensor, reduction: str) -> Tensor:
    values = values.where(counted, 0)
    if reduction == "none":
        return values
    if reduction == "sum":
        return values.sum()
    return values.sum() / divisor.where(divisor != 0, 1)


def _check_options(reduction: str, label_smoothing: float, softcap: float | None) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r}: give one of {_REDUCTIONS}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing}: give a number from 0 to 1")
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap={softcap}: give a positive number or None")


def _check_tensors(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, class_dim: int, ignore_index: int
) -> None:
    classes = logits.shape[class_dim]
    shape = list(logits.shape)
    if not target.is_floating_point():
        del shape[class_dim]
    if list(target.shape) != shape:
        raise ValueError(f"target is {list(target.shape)}; for these logits it must be {shape}")
    if class_weight is not None and class_weight.shape != (classes,):
        raise ValueError(
            f"class_weight is {list(class_weight.shape)}; give one for each of {classes} classes"
        )
    if not target.is_floating_point():
        outside = ((target < 0) | (target >= classes)) & (target != ignore_index)
        if outside.any():
            raise ValueError(
                f"a target is {int(target[outside][0])}; give 0 to {classes - 1}, or {ignore_index}"
            )
