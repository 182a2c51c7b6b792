"""Norms over the last dimension. Results have the input's dtype, and no argument is overwritten."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from impl.norms.arguments import check_alike, check_eps, check_input, check_vectors, on_kernels, widened

Form = Literal["llama", "gemma"]


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, form: Form = "llama") -> Tensor:
    """x / sqrt(mean(x^2) + eps), scaled.

    Llama's form rounds that to the dtype of `x` and then multiplies by `weight`. Gemma's multiplies by
    1 + weight in float32 and rounds once.
    """
    _check_form(form)
    return _normalise(x, None, weight, None, eps, form)[0]


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, form: Form = "llama"
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)`, and the sum, which is the next layer's residual."""
    _check_form(form)
    check_alike("residual", residual, x)
    return _normalise(x, residual, weight, None, eps, form)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias."""
    return _normalise(x, None, weight, bias, eps, "layer")[0]


def _check_form(form: str) -> None:
    if form not in ("llama", "gemma"):
        raise ValueError(f"form={form!r}: the forms are 'llama' and 'gemma'")


def _normalise(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, form: str
) -> tuple[Tensor, Tensor]:
    """The result, and the tensor that was normalised."""
    check_input("x", x, 1)
    check_vectors(x, -1, weight=weight, bias=bias)
    check_eps(eps)
    if on_kernels(x):
        y, total = _RowNorm.apply(x, residual, weight, bias, eps, form)
        return y, x if total is None else total
    total = x if residual is None else x + residual
    y = widened(total)
    if form == "layer":
        y = y - y.mean(-1, keepdim=True)
    # A division: the derivative of rsqrt cubes its result, which underflows for inputs above 1e13.
    y = y / (y.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = widened(y.to(x.dtype)) if form == "llama" else y
        y = y * (1 + widened(weight) if form == "gemma" else widened(weight))
    return (y if bias is None else y + widened(bias)).to(x.dtype), total


class _RowNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        form: str,
    ) -> tuple[Tensor, Tensor | None]:
        from impl.norms.kernels import rows

        y, total, means, rstds = rows.forward(x, residual, weight, bias, eps, form)
        ctx.form = form
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if total is None else total, weight, bias, means, rstds)
        return y, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        from impl.norms.kernels import rows

        x, weight, bias, means, rstds = ctx.saved_tensors
        _, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        dx, dweight, dbias = dtotal, None, None
        if dy is not None:
            dweight = weight.new_empty(weight.shape) if needs_weight else None
            dbias = bias.new_empty(bias.shape) if needs_bias else None
            dx = rows.backward(x, dy, dtotal, weight, means, rstds, dweight, dbias, ctx.form)
        return dx, dx if needs_residual else None, dweight, dbias, None, None
