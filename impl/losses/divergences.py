"""Divergences between a student's log-probabilities and a teacher's distribution."""

import math

import torch
from torch import Tensor

from impl.precision import at_least_float32

_REDUCTIONS = ("batchmean", "mean", "sum", "none")


def kl_div(
    log_q: Tensor,
    target: Tensor,
    *,
    reduction: str = "batchmean",
    log_target: bool = False,
    eps: float = 0.0,
    labels: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """p (log max(p, eps) - log q), in float32 or wider. `target` is p, or with `log_target` its logarithm.

    A row whose label is `ignore_index` adds nothing, and neither mean counts it.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r}: give one of {_REDUCTIONS}")
    counted = _counted_rows(log_q, target, labels, ignore_index)
    target = at_least_float32(target)
    if log_target:
        terms = _kl_terms(target, at_least_float32(log_q))
    else:
        terms = torch.xlogy(target, target.clamp(min=eps)) - target * log_q.where(target != 0, 0)
    terms = terms.where(counted, 0)
    if reduction == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    rows = counted.sum().clamp(min=1)
    if reduction == "batchmean":
        return terms.sum() / rows
    return terms.sum() / (rows * terms.shape[1:].numel())


def jsd(
    log_q: Tensor,
    log_p: Tensor,
    *,
    beta: float = 0.5,
    labels: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """beta KL(p, m) + (1 - beta) KL(q, m) for m = beta p + (1 - beta) q, as a mean over the counted rows.

    By convention, beta = 0 gives KL(p, q) and beta = 1 gives KL(q, p).
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"beta={beta}: give a number from 0 to 1")
    counted = _counted_rows(log_q, log_p, labels, ignore_index)
    student = at_least_float32(log_q)
    teacher = at_least_float32(log_p)
    if beta == 0:
        terms = _kl_terms(teacher, student)
    elif beta == 1:
        terms = _kl_terms(student, teacher)
    else:
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        terms = beta * _kl_terms(teacher, mixture) + (1 - beta) * _kl_terms(student, mixture)
    return (terms.where(counted, 0).sum() / counted.sum().clamp(min=1)).to(log_q.dtype)


def _kl_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    """A class of probability 0 adds nothing, though its logarithm is infinite."""
    return log_p.exp() * (log_p - log_q).where(log_p != -math.inf, 0)


def _counted_rows(log_q: Tensor, target: Tensor, labels: Tensor | None, ignore_index: int) -> Tensor:
    """A mask over dimension 0 that broadcasts against the inputs."""
    if log_q.shape != target.shape or log_q.dim() < 2:
        raise ValueError(
            f"the inputs are {list(log_q.shape)} and {list(target.shape)}; give two of (rows, ...)"
        )
    rows = len(log_q)
    if labels is None:
        counted = log_q.new_ones(rows, dtype=torch.bool)
    elif labels.shape == (rows,):
        counted = labels != ignore_index
    else:
        raise ValueError(f"labels is {list(labels.shape)}; give one for each of {rows} rows")
    return counted.view(rows, *[1] * (log_q.dim() - 1))
