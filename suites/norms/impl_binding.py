"""How `impl` spells the norms. An in-place op gives back its argument, so a result left elsewhere fails."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("impl", module="impl")


@binding.form("Triton kernels")
def triton_kernels() -> AbstractContextManager[None]:
    if not lookup("impl.dispatch.has_triton")():
        raise Unsupported("Triton is not installed")
    return lookup("impl.dispatch.forced")("triton")


def call(name: str, args: dict[str, Any]) -> Call:
    function = lookup(f"impl.norms.{name}")
    return lambda: function(**args)


def call_for_pair(name: str, args: dict[str, Any], *outputs: str) -> Call:
    run = call(name, args)
    return lambda: dict(zip(outputs, run(), strict=True))


def call_in_place(name: str, args: dict[str, Any], overwritten: Any) -> Call:
    function = lookup(f"impl.norms.{name}")

    def run() -> Any:
        function(**args)
        return overwritten

    return run


@binding.op("rms_norm")
def rms_norm(**args: Any) -> Call:
    return call("rms_norm", args)


@binding.op("fused_add_rms_norm")
def fused_add_rms_norm(**args: Any) -> Call:
    return call_for_pair("fused_add_rms_norm", args, "output", "sum")


@binding.op("layer_norm")
def layer_norm(**args: Any) -> Call:
    return call("layer_norm", args)


@binding.op("group_norm")
def group_norm(**args: Any) -> Call:
    return call("group_norm", args)


@binding.op("inplace_abn")
def inplace_abn(**args: Any) -> Call:
    running = {name: args[name] for name in ("running_mean", "running_var")}
    return call_in_place("inplace_abn", args, {"output": args["x"], **running})


@binding.op("abn_mean_var")
def mean_var(**args: Any) -> Call:
    return call_for_pair("abn.mean_var", args, "mean", "var")


@binding.op("abn_forward")
def forward(**args: Any) -> Call:
    return call_in_place("abn.forward", args, args["x"])


@binding.op("abn_edz_eydz")
def edz_eydz(**args: Any) -> Call:
    return call_for_pair("abn.edz_eydz", args, "edz", "eydz")


@binding.op("abn_backward")
def backward(**args: Any) -> Call:
    return call("abn.backward", args)


@binding.op("abn_leaky_relu_forward")
def leaky_relu_forward(z: Tensor, slope: float) -> Call:
    return call_in_place("abn.leaky_relu_forward", {"z": z, "slope": slope}, z)


@binding.op("abn_leaky_relu_backward")
def leaky_relu_backward(z: Tensor, dz: Tensor, slope: float) -> Call:
    return call_in_place("abn.leaky_relu_backward", {"z": z, "dz": dz, "slope": slope}, {"z": z, "dz": dz})


@binding.op("abn_elu_forward")
def elu_forward(z: Tensor) -> Call:
    return call_in_place("abn.elu_forward", {"z": z}, z)


@binding.op("abn_elu_backward")
def elu_backward(z: Tensor, dz: Tensor) -> Call:
    return call_in_place("abn.elu_backward", {"z": z, "dz": dz}, {"z": z, "dz": dz})
