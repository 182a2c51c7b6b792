"""How fla-core spells the sequence ops. Its chunked kernels are the usual path, and each other is a form."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from harness import Args, Binding, Unsupported, lookup

Call = Callable[[], Any]

# A form covers every op of its binding, and these ops have different kernels.
convolution = Binding("fla-core", module="fla", imports=["fla.modules", "fla.ops"])
linear = Binding("fla-core")
delta = Binding("fla-core")
softmax = Binding("fla-core")

_KERNEL = ContextVar("kernel", default="chunk")
_MOST_STEPS = 300
"""More tokens than any class has. Each is a launch of its own, and a further one shows nothing new."""
_NAMES = {
    "gate": ["g"],
    "head_gate": ["g_gamma"],
    "key_gate": ["gk"],
    "value_gate": ["gv"],
    "normalise": ["normalize"],
    "values_first": ["state_v_first", "transpose_state_layout"],
    "output_chunk_states": ["return_intermediate_states"],
    "output_scores": ["output_attentions"],
    "unit_keys": ["use_qk_l2norm_in_kernel"],
    "log_rate": ["A_log"],
    "gate_bias": ["dt_bias"],
    "beta_logits": ["use_beta_sigmoid_in_kernel"],
    "double_beta": ["allow_neg_eigval"],
    "keep_intermediates": ["disable_recompute"],
    "fixed_shapes": ["use_graph"],
    "window": ["window_size"],
    "sink": ["sink_bias"],
    "scale_gate": ["do_gate_scale"],
}


@contextlib.contextmanager
def using(kernel: str) -> Iterator[None]:
    token = _KERNEL.set(kernel)
    try:
        yield
    finally:
        _KERNEL.reset(token)


for each in (convolution, linear, delta):
    each.form("recurrent kernel", cpu_only=False)(functools.partial(using, "fused_recurrent"))
linear.form("fused chunk kernel", cpu_only=False)(functools.partial(using, "fused_chunk"))
linear.form("parallel kernel", cpu_only=False)(functools.partial(using, "parallel"))


@functools.cache
def source(function: Any) -> str:
    return inspect.getsource(function)


def takes(function: Any, name: str) -> bool:
    """Some options are read out of `**kwargs`, where a release that lacks one would ignore it."""
    if name in inspect.signature(function).parameters:
        return True
    return any(f"{quote}{name}{quote}" in source(function) for quote in "'\"")


def spelt(function: Any, args: Args, chunk: int = 64) -> Args:
    """These arguments and their hints, by the function's names."""
    args = {**args, **args.get("hints", {})}
    args.pop("hints", None)
    if args.pop("host_boundaries", False):
        args["cu_seqlens_cpu"] = args["cu_seqlens"].cpu()
    if args.pop("chunk_table", False):
        args["chunk_indices"] = lookup("fla.ops.utils.prepare_chunk_indices")(args["cu_seqlens"], chunk)
    if args.pop("buffer", False):
        args["out"] = args["v"].new_empty(args["v"].shape)
    keywords = {}
    for ours, value in args.items():
        names = [name for name in _NAMES.get(ours, [ours]) if takes(function, name)]
        if not names:
            raise Unsupported(f"{function.__name__} has no option for `{ours}`")
        keywords[names[0]] = value
    return keywords


def stateful_call(function: Any, args: Args) -> Call:
    keywords = spelt(function, args)
    second = "scores" if args.get("output_scores") else "final_state"

    def run() -> Args:
        with torch.set_grad_enabled(not args.get("output_chunk_states")):  # It refuses them in training.
            results = dict(zip(("output", second, "chunk_states"), function(**keywords), strict=False))
        if isinstance(results[second], tuple):
            results["final_state"], results["final_key_sum"] = results[second]
        if "out" in keywords:
            results["output"] = keywords["out"]
        return results

    return run


def convolution_function(name: str) -> Any:
    return lookup(f"fla.modules.causal_conv1d.{name}", f"fla.modules.convolution.{name}")


@convolution.op("sequences.causal_conv1d")
def causal_conv1d(**args: Any) -> Call:
    if _KERNEL.get() != "chunk":
        return functools.partial(convolve_in_steps, **args)
    if "chunk_table" in args.get("hints", {}):
        launcher = convolution_function("causal_conv1d_fwd")
        if not takes(launcher, "BT") and not takes(launcher, "chunk_size"):
            raise Unsupported("its chunks have no fixed size")
    if "mask" not in args:
        return stateful_call(convolution_function("causal_conv1d"), args)
    # Only the layer takes a mask, and it may apply that in place.
    x, weight, bias, activation = (args.pop(name) for name in ("x", "weight", "bias", "activation"))
    layer = lookup("fla.modules.ShortConvolution")(*weight.shape, bias=True, activation=activation)
    parameters = {"weight": weight[:, None], "bias": bias}
    return lambda: torch.func.functional_call(layer, parameters, (x.clone(),), args)[0]


def convolve_in_steps(
    x: Tensor,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **args: Any,
) -> Args:
    if x.shape[1] > _MOST_STEPS:
        raise Unsupported("it takes one token a call")
    update = convolution_function("causal_conv1d_update")
    keywords = spelt(update, args)
    cache = x.new_zeros(len(x), *args["weight"].shape)
    if initial_state is not None:
        cache.copy_(initial_state.detach())
    outputs = []
    for token in range(x.shape[1]):
        # A step takes its tokens as (batch, channels), or with a dimension of 1 on either side of the batch.
        index = [(slice(None), token), (slice(None), token, None), (None, slice(None), token)][token % 3]
        y, cache = update(x[index], cache, None if residual is None else residual[index], **keywords)
        outputs.append(y.reshape(len(x), -1))
    output = torch.stack(outputs, dim=1).detach()
    return {"output": output, "final_state": cache if output_final_state else None}


@linear.op("sequences.linear_attention")
def linear_attention(**args: Any) -> Call:
    kernel = _KERNEL.get()
    if args.keys() & {"key_gate", "value_gate"}:
        if kernel == "fused_chunk":
            raise Unsupported("fused_chunk_gla is deprecated")
        if kernel == "chunk" and "key_gate" in args:
            args["g"] = args.pop("key_gate")
        return stateful_call(lookup(f"fla.ops.gla.{kernel}_gla"), args)
    if args.keys() & {"gate", "head_gate"} or kernel == "parallel":
        return stateful_call(lookup(f"fla.ops.simple_gla.{kernel}_simple_gla"), args)
    function = lookup(f"fla.ops.linear_attn.{kernel}_linear_attn")
    if "initial_key_sum" in args:
        if "tuple" not in str(inspect.signature(function).parameters["initial_state"]):
            raise Unsupported("its state has no sum of the keys")
        args["initial_state"] = (args["initial_state"], args.pop("initial_key_sum"))
    return stateful_call(function, {"normalise": False, **args})


@delta.op("sequences.gated_delta_rule")
def gated_delta_rule(**args: Any) -> Call:
    rule = "gated_delta_rule" if args.keys() & {"gate", "key_gate", "value_gate"} else "delta_rule"
    function = lookup(f"fla.ops.{rule}.{_KERNEL.get()}_{rule}")
    if args["v"].shape[2] != args["k"].shape[2] and "HV" not in source(function):
        raise Unsupported("it documents one count of heads")
    if _KERNEL.get() == "chunk" and ("beta" not in args or args["beta"].dim() > 3):
        raise Unsupported("its chunked kernel needs one beta for each head")
    if "log_rate" in args:
        args["use_gate_in_kernel"] = True
    return stateful_call(function, args)


@softmax.op("sequences.attention")
def attention(**args: Any) -> Call:
    if args.pop("float32_output", False):
        args["output_dtype"] = torch.float32
    batch, length = args["k"].shape[:2]
    if args["q"].shape[1] == length:
        function = lookup("fla.ops.attn.parallel_attn")
        return functools.partial(function, **spelt(function, args, chunk=128))

    shape = (*args["q"].shape[:3], -1)
    if "cu_seqlens" not in args:
        if shape[1] > 1:
            raise Unsupported("it takes a query for every key, or one for each sequence")
        args |= {name: args[name].flatten(0, 1)[None] for name in ("q", "k", "v", "gate") if name in args}
        args["cu_seqlens"] = length * torch.arange(batch + 1, device=args["k"].device)
    function = lookup("fla.ops.attn.decoding.attn_decoding_one_step")
    keywords = spelt(function, args)
    return lambda: function(**keywords).reshape(shape)
