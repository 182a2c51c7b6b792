"""The eight functions that In-Place ABN is made of. None of them is differentiable.

Tensors are (N, C, ...) in any memory layout. Per channel, g = |weight| + eps (1 without a weight) and m is
the number of samples. Statistics and sums are float32, or float64 for a float64 input. `forward`,
`edz_eydz` and `backward` take an activation, which they apply or undo in the same pass over memory.
"""

import torch
from torch import Tensor

from impl.norms.activation import IDENTITY, Activation, apply_, undo
from impl.norms.arguments import (
    check_alike,
    check_eps,
    check_input,
    check_vectors,
    check_writable,
    on_kernels,
    samples,
    widened,
)


@torch.no_grad()
def mean_var(
    x: Tensor, running: tuple[Tensor, Tensor] | None = None, momentum: float = 0.1
) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance. The `running` pair moves towards the unbiased ones."""
    check_input("x", x, 2)
    count, least = samples(x), 2 if running else 1
    if count < least:
        raise ValueError(f"x has shape {tuple(x.shape)}; statistics need {least} or more values a channel")
    if running:
        check_vectors(x, 1, running_mean=running[0], running_var=running[1])
        check_writable("running_mean", running[0])
        check_writable("running_var", running[1])
    if on_kernels(x):
        from impl.norms.kernels import moments

        return moments.mean_var(x, running, momentum)
    var, mean = torch.var_mean(widened(x), _other_dims(x), correction=0)
    if running:
        for average, value in zip(running, (mean, var * (count / (count - 1))), strict=True):
            average.copy_(widened(average) * (1 - momentum) + value * momentum)
    return mean, var


def forward(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    activation: Activation = IDENTITY,
) -> Tensor:
    """Overwrite `x` with z = activation((x - mean) g / sqrt(var + eps) + bias), and return it."""
    _check(x, eps, mean=mean, var=var, weight=weight, bias=bias)
    check_writable("x", x)
    with torch.no_grad():
        if on_kernels(x):
            from impl.norms.kernels import abn

            abn.forward(x, mean, var, weight, bias, eps, activation)
            return x
        u = widened(x).sub_(_along(mean, x)).mul_(_gain(weight, eps, x) / (_along(var, x) + eps).sqrt())
        z = apply_(u if bias is None else u.add_(_along(bias, x)), activation)
        if x.dtype == torch.float16:
            # The backward pass picks the slope by z < 0, so a negative value must not underflow to zero.
            z = torch.where(z < 0, z.clamp(max=-(2.0**-24)), z)
        return x.copy_(z)


def edz_eydz(
    z: Tensor,
    dz: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    activation: Activation = IDENTITY,
) -> tuple[Tensor, Tensor]:
    """Each channel's sum(dz) and sum(y dz), where y = (z - bias) / g is the normalised input."""
    return gradient_sums(z, dz, weight, bias, eps, activation)[:2]


@torch.no_grad()
def gradient_sums(
    z: Tensor, dz: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """`edz_eydz`, and the weight's gradient. A weight of 0 counts as positive, so that it can leave 0."""
    _check(z, eps, weight=weight, bias=bias)
    check_alike("dz", dz, z)
    if on_kernels(z):
        from impl.norms.kernels import abn

        return abn.gradient_sums(z, dz, weight, bias, eps, activation)
    y, du = _recovered(z, dz, weight, bias, eps, activation)
    edz, eydz = du.sum(_other_dims(z)), (y * du).sum(_other_dims(z))
    return edz, eydz, eydz if weight is None else torch.where(weight < 0, -eydz, eydz)


@torch.no_grad()
def backward(
    z: Tensor,
    dz: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    edz: Tensor | None,
    eydz: Tensor | None,
    eps: float = 1e-5,
    activation: Activation = IDENTITY,
) -> Tensor:
    """dx = (dz - edz / m - y eydz / m) g / sqrt(var + eps). In eval mode, pass None for both sums."""
    _check(z, eps, var=var, weight=weight, bias=bias, edz=edz, eydz=eydz)
    check_alike("dz", dz, z)
    if (edz is None) != (eydz is None):
        raise ValueError("give both edz and eydz, or neither")
    if on_kernels(z):
        from impl.norms.kernels import abn

        return abn.backward(z, dz, var, weight, bias, edz, eydz, eps, activation)
    y, du = _recovered(z, dz, weight, bias, eps, activation)
    if edz is not None and eydz is not None:
        du = du - (_along(edz, z) + y * _along(eydz, z)) / samples(z)
    return (du * (_gain(weight, eps, z) / (_along(var, z) + eps).sqrt())).to(z.dtype)


def leaky_relu_forward(z: Tensor, slope: float = 0.01) -> Tensor:
    """In place, where z < 0: z *= slope."""
    return _activate(z, Activation.named("leaky_relu", slope))


def leaky_relu_backward(z: Tensor, dz: Tensor, slope: float = 0.01) -> tuple[Tensor, Tensor]:
    """In place, where z < 0: dz *= slope, and z /= slope."""
    return _deactivate(z, dz, Activation.named("leaky_relu", slope))


def elu_forward(z: Tensor, alpha: float = 1.0) -> Tensor:
    """In place, where z < 0: z = alpha (exp(z) - 1)."""
    return _activate(z, Activation.named("elu", alpha))


def elu_backward(z: Tensor, dz: Tensor, alpha: float = 1.0) -> tuple[Tensor, Tensor]:
    """In place, where z < 0: dz *= z + alpha, and z = log1p(z / alpha), which is kept finite."""
    return _deactivate(z, dz, Activation.named("elu", alpha))


def _activate(z: Tensor, activation: Activation) -> Tensor:
    check_input("z", z, 0)
    check_writable("z", z)
    if on_kernels(z):
        from impl.norms.kernels import activations

        activations.apply_(z.detach(), activation)
    else:
        apply_(z.detach(), activation)
    return z


def _deactivate(z: Tensor, dz: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    check_input("z", z, 0)
    check_alike("dz", dz, z)
    check_writable("z", z)
    check_writable("dz", dz)
    if on_kernels(z):
        from impl.norms.kernels import activations

        activations.undo_(z.detach(), dz.detach(), activation)
    else:
        u, du = undo(widened(z.detach()), widened(dz.detach()), activation, z.dtype)
        z.detach().copy_(u)
        dz.detach().copy_(du)
    return z, dz


def _check(x: Tensor, eps: float, **vectors: Tensor | None) -> None:
    check_input("the input", x, 2)
    check_vectors(x, 1, **vectors)
    check_eps(eps)


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _along(vector: Tensor, x: Tensor) -> Tensor:
    """A per-channel vector, widened and shaped to broadcast against `x`."""
    return vector.to(torch.promote_types(x.dtype, torch.float32)).reshape(len(vector), *[1] * (x.dim() - 2))


def _gain(weight: Tensor | None, eps: float, x: Tensor) -> Tensor | float:
    return 1.0 if weight is None else _along(weight, x).abs() + eps


def _recovered(
    z: Tensor, dz: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: Activation
) -> tuple[Tensor, Tensor]:
    u, du = undo(widened(z), widened(dz), activation, z.dtype)
    return (u if bias is None else u - _along(bias, z)) / _gain(weight, eps, z), du
