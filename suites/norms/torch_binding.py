"""How torch's own norms spell the ops."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("torch", module="torch", on_host=True)


def rms_function(weight: Tensor | None, eps: float, form: str) -> Callable[[Tensor], Tensor]:
    function = lookup("torch.nn.functional.rms_norm")
    if form == "gemma" and weight is not None:
        return lambda x: function(x.float(), x.shape[-1:], 1 + weight.float(), eps).to(x.dtype)
    return lambda x: function(x, x.shape[-1:], weight, eps)


@binding.op("rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, form: str = "llama") -> Call:
    function = rms_function(weight, eps, form)
    return lambda: function(x)


@binding.op("fused_add_rms_norm")
def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, form: str = "llama"
) -> Call:
    function = rms_function(weight, eps, form)

    def run() -> dict[str, Tensor]:
        total = x + residual
        return {"output": function(total), "sum": total}

    return run


@binding.op("layer_norm")
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Call:
    function = lookup("torch.nn.functional.layer_norm")
    return lambda: function(x, x.shape[-1:], weight, bias, eps)


@binding.op("group_norm")
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Call:
    function = lookup("torch.nn.functional.group_norm")
    return lambda: function(x, groups, weight, bias, eps)


@binding.op("inplace_abn")
def batch_norm_and_activation(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str,
    activation_param: float,
) -> Call:
    if activation == "relu" or activation_param == 0:
        raise Unsupported("it inverts nothing, so it has no reason to refuse this activation")
    batch_norm = lookup("torch.nn.functional.batch_norm")
    activate = None if activation == "identity" else lookup(f"torch.nn.functional.{activation}_")

    def run() -> dict[str, Tensor | None]:
        scale = None if weight is None else weight.abs() + eps
        u = batch_norm(x, running_mean, running_var, scale, bias, training, momentum, eps)
        output = activate(u, activation_param) if activate else u
        return {"output": output, "running_mean": running_mean, "running_var": running_var}

    return run
