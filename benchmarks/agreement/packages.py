"""Calls that launch the kernels of packages, beyond those that the built-in suites reach."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

Call = Callable[[torch.dtype], Any]


def _random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def _named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def forward_and_backward(call: Call, dtype: torch.dtype) -> None:
    outputs = [
        leaf for leaf in tree_leaves(call(dtype)) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]
    torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def _liger(path: str, arguments: Callable[[torch.dtype], list[Any]]) -> Call:
    return lambda dtype: _named(f"liger_kernel.ops.{path}").apply(*arguments(dtype))


def _rows(dtype: torch.dtype) -> torch.Tensor:
    return _random(dtype, 24, 300) * 1  # Not a leaf: some kernels write over their input.


def _labels() -> torch.Tensor:
    return torch.randint(300, (24,), device="cuda")


def _heads(dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        _random(dtype, 2, 4, 12, 32) * 1,
        _random(dtype, 2, 2, 12, 32) * 1,
        *_random(dtype, 2, 1, 12, 32).detach(),
    ]


LIGER: dict[str, Call] = {
    "cross_entropy": _liger("cross_entropy.LigerCrossEntropyFunction", lambda d: [_rows(d), _labels(), None]),
    "linear_cross_entropy": _liger(
        "fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction",
        lambda d: [_random(d, 24, 32), _random(d, 300, 32), _labels()],
    ),
    "kl_div": _liger(
        "kl_div.LigerKLDivLossFunction", lambda d: [_rows(d).log_softmax(1), _rows(d).detach().softmax(1)]
    ),
    "jsd": _liger(
        "jsd.LigerJSDFunction", lambda d: [_rows(d).log_softmax(1), _rows(d).detach().log_softmax(1)]
    ),
    "tvd": _liger("tvd.LigerTVDLossFunction", lambda d: [_rows(d).softmax(1), _rows(d).detach().softmax(1)]),
    "swiglu": _liger("swiglu.LigerSiLUMulFunction", lambda d: [_rows(d), _rows(d)]),
    "geglu": _liger("geglu.LigerGELUMulFunction", lambda d: [_rows(d), _rows(d)]),
    "rope": _liger("rope.LigerRopeFunction", _heads),
    "softmax": _liger("softmax.LigerSoftmaxFunction", lambda d: [_rows(d)]),
    "sparsemax": _liger("sparsemax.LigerSparsemaxFunction", lambda d: [_rows(d), -1]),
    "dyt": _liger(
        "dyt.LigerDyTFunction", lambda d: [_rows(d), _random(d, 1), _random(d, 300), _random(d, 300)]
    ),
    "poly_norm": _liger(
        "poly_norm.LigerPolyNormFunction", lambda d: [_rows(d), _random(d, 3), _random(d, 1)[0]]
    ),
    "add_rms_norm": _liger(
        "fused_add_rms_norm.LigerFusedAddRMSNormFunction",
        lambda d: [_rows(d), _rows(d), _random(d, 300), 1e-6],
    ),
}


def _fla(path: str, extras: str = "", length: int = 100) -> Call:
    """An attention-like op on q, k and v. `extras` names its further arguments."""

    def call(dtype: torch.dtype) -> Any:
        q, k, v, gates = (_random(dtype, 2, length, 2, 64) for _ in range(4))
        per_head = _random(dtype, 2, length, 2)
        made = {
            "g": ("g", F.logsigmoid(per_head.float())),
            "g_per_key": ("g", F.logsigmoid(gates.float())),
            "gk": ("gk", F.logsigmoid(gates.float())),
            "beta": ("beta", per_head.sigmoid()),
        }
        further = dict(made[name] for name in extras.split())
        return _named(f"fla.ops.{path}")(F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, **further)

    return call


def _fla_module(path: str, arguments: Callable[[torch.dtype], list[Any]]) -> Call:
    return lambda dtype: _named(f"fla.modules.{path}")(*arguments(dtype))


FLA: dict[str, Call] = {
    "chunk_gated_delta_rule": _fla("gated_delta_rule.chunk_gated_delta_rule", "g beta"),
    "chunk_delta_rule": _fla("delta_rule.chunk_delta_rule", "beta"),
    "recurrent_delta_rule": _fla("delta_rule.fused_recurrent_delta_rule", "beta"),
    "chunk_gla": _fla("gla.chunk_gla", "g_per_key"),
    "recurrent_gla": _fla("gla.fused_recurrent_gla", "gk"),
    "chunk_simple_gla": _fla("simple_gla.chunk_simple_gla", "g"),
    "fused_simple_gla": _fla("simple_gla.fused_chunk_simple_gla", "g"),
    "parallel_simple_gla": _fla("simple_gla.parallel_simple_gla", "g"),
    "chunk_kda": _fla("kda.chunk_kda", "g_per_key beta"),
    "attention": _fla("attn.parallel_attn"),
    "hgrn": lambda d: _named("fla.ops.hgrn.chunk_hgrn")(
        _random(d, 2, 200, 64), F.logsigmoid(_random(d, 2, 200, 64))
    ),
    "layer_norm": _fla_module("layernorm.layer_norm", lambda d: [_rows(d), _random(d, 300), _random(d, 300)]),
    "l2_norm": _fla_module("l2norm.l2norm", lambda d: [_rows(d)]),
    "gated_norm": _fla_module(
        "fused_norm_gate.rms_norm_gated", lambda d: [_rows(d), _rows(d), _random(d, 300), None]
    ),
    "swiglu": _fla_module("activations.swiglu", lambda d: [_rows(d), _rows(d)]),
    "sigmoid": _fla_module("activations.sigmoid", lambda d: [_rows(d)]),
    "cross_entropy": _fla_module("fused_cross_entropy.cross_entropy_loss", lambda d: [_rows(d), _labels()]),
    "convolution": _fla_module(
        "convolution.causal_conv1d", lambda d: [_random(d, 2, 100, 64), _random(d, 64, 4)]
    ),
    "token_shift": _fla_module("token_shift.token_shift", lambda d: [_random(d, 2, 100, 64)]),
}
CALLS = {"liger-kernel": LIGER, "fla-core": FLA}
