"""In-Place Activated BatchNorm as a differentiable function and as a module."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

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
    """The kernels that take a whole channel at once, if they suit `x`."""
    if not on_kernels(x):
        return None
    from impl.norms.kernels import channels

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


class InPlaceABN(nn.Module):
    """BatchNorm and an activation in one layer that overwrites its input. It has BatchNorm's state."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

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
    ) -> None:
        """With `momentum=None` the running statistics are the plain average over all batches."""
        super().__init__()
        check_eps(eps)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.activation = Activation.named(activation, activation_param)

        def filled(value: float) -> Tensor:
            return torch.full((num_features,), value, device=device, dtype=dtype)

        self.weight: nn.Parameter | None
        self.bias: nn.Parameter | None
        self.register_parameter("weight", nn.Parameter(filled(1.0)) if affine else None)
        self.register_parameter("bias", nn.Parameter(filled(0.0)) if affine else None)
        batches = torch.tensor(0, device=device)
        state = {"running_mean": filled(0.0), "running_var": filled(1.0), "num_batches_tracked": batches}
        for name, value in state.items():
            self.register_buffer(name, value if track_running_stats else None)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() < 2 or x.shape[1] != self.num_features:
            raise ValueError(f"x has shape {tuple(x.shape)}; this layer takes (N, {self.num_features}, ...)")
        batches = self.num_batches_tracked if self.training else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if batches is None else 1 / (int(batches) + 1)
        z = inplace_abn(
            x,
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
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
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={self.weight is not None}, activation={self.activation.name}({self.activation.param})"
        )
