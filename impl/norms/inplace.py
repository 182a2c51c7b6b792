"""In-Place Activated BatchNorm as a differentiable function and as a module."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from impl.norms import abn
from impl.norms.activation import Activation
from impl.norms.arguments import check_eps, check_input, check_vectors, check_writable, on_kernels, samples


def inplace_abn(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float | None = None,
) -> Tensor:
    """Overwrite `x` (N, C, ...) with activation(BatchNorm(x)), whose scale is |weight| + eps.

    Only the result is kept for the backward pass, which inverts it. `activation_param` is leaky ReLU's
    slope (0.01 by default) or ELU's alpha (1). Training updates the running statistics, if given.
    """
    chosen = Activation.named(activation, activation_param)
    check_input("x", x, 2)
    check_vectors(x, 1, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    check_eps(eps)
    check_writable("x", x)
    if (running_mean is None) != (running_var is None):
        raise ValueError("give both running_mean and running_var, or neither")
    running = None if running_mean is None or running_var is None else (running_mean, running_var)
    if training and samples(x) < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; training needs 2 or more values a channel")
    if not (training or running):
        raise ValueError("eval mode needs running_mean and running_var")
    if training and running:
        check_writable("running_mean", running[0])
        check_writable("running_var", running[1])
    return _InPlaceABN.apply(x, weight, bias, running, momentum, training, eps, chosen)


def _channel_kernels(x: Tensor) -> ModuleType | None:
    """The kernels that give each channel to one program, if any suit `x`."""
    if not on_kernels(x):
        return None
    from impl.norms.kernels import channels, streamed

    if streamed.fit(x):
        return streamed
    return channels if channels.fit(x) else None


class _InPlaceABN(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: tuple[Tensor, Tensor] | None,
        momentum: float,
        training: bool,
        eps: float,
        activation: Activation,
    ) -> Tensor:
        if running and not training:
            # A copy, since a training step may move the running variance before this call's backward pass.
            var = running[1].clone()
            abn.forward(x, running[0], var, weight, bias, eps, activation)
        elif kernels := _channel_kernels(x):
            var = kernels.forward(x, weight, bias, running, momentum, eps, activation)
        else:
            mean, var = abn.mean_var(x, running, momentum)
            abn.forward(x, mean, var, weight, bias, eps, activation)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x, var, weight, bias)
        ctx.training, ctx.settings = training, (eps, activation)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        # Neither z nor dz is written to: the next layer saved z too, and a residual branch shares dz.
        z, var, weight, bias = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        dx = edz = eydz = dweight = None
        if ctx.training and needs_x and (kernels := _channel_kernels(z)):
            dx, dweight, edz = kernels.backward(z, dz, var, weight, bias, *ctx.settings)
        elif ctx.training or needs_weight or needs_bias:
            edz, eydz, dweight = abn.gradient_sums(z, dz, weight, bias, *ctx.settings)
        if needs_x and dx is None:
            sums = (edz, eydz) if ctx.training else (None, None)
            dx = abn.backward(z, dz, var, weight, bias, *sums, *ctx.settings)
        return dx, dweight if needs_weight else None, edz if needs_bias else None, *[None] * 5


class InPlaceABN(_BatchNorm):
    """BatchNorm and an activation in one layer that overwrites its input.

    torch's tools, such as `update_bn` and FSDP's mixed precision, find BatchNorm layers by their base class.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        """With `momentum=None` the running statistics are the plain average over all batches."""
        check_eps(eps)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.activation = Activation.named(activation, activation_param)
        if not bias:  # The base class of torch 2.11 has no such argument.
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles of the layer lack these two attributes."""
        super().__setstate__(state)
        vars(self).setdefault("affine", self.weight is not None)
        vars(self).setdefault("track_running_stats", self.running_mean is not None)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Refuses `convert_sync_batchnorm`, which would swap in a layer without the activation.

        That function takes every subclass of BatchNorm and has no hook. This is the one method that it calls.
        """
        if sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
            raise TypeError(
                "convert_sync_batchnorm would drop the activation of InPlaceABN; "
                "convert only the submodules that have no InPlaceABN"
            )
        return super().named_children()

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() < 2 or x.shape[1] != self.num_features:
            raise ValueError(f"x has shape {tuple(x.shape)}; this layer takes (N, {self.num_features}, ...)")
        # Clearing `track_running_stats` on a layer that has statistics freezes them, as in BatchNorm.
        frozen = self.training and not self.track_running_stats
        batches = self.num_batches_tracked if self.training and not frozen else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if batches is None else 1 / (int(batches) + 1)
        z = inplace_abn(
            x,
            self.weight,
            self.bias,
            None if frozen else self.running_mean,
            None if frozen else self.running_var,
            self.training or self.running_mean is None,
            momentum,
            self.eps,
            self.activation.name,
            self.activation.param,
        )
        if batches is not None:
            batches.add_(1)
        return z

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation.name}({self.activation.param})"
