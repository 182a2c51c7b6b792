"""Builds the optimizer that `choose_adam` picks."""

import logging
from importlib import import_module
from importlib.util import find_spec

import torch
from torch.optim.optimizer import ParamsT

from impl.dispatch import has_triton
from impl.optim.adam import FairseqAdam, RAdam
from impl.optim.selection import AdamOptions, Capabilities, Implementation, choose_adam

_log = logging.getLogger(__name__)


def detect_capabilities() -> Capabilities:
    habana = find_spec("habana_frameworks") is not None
    return Capabilities(cuda=torch.cuda.is_available(), fused=has_triton(), habana=habana)


def build_adam(
    params: ParamsT,
    options: AdamOptions | None = None,
    machine: Capabilities | None = None,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> torch.optim.Optimizer:
    """The chosen optimizer, for this machine unless another is given. Weight decay is always decoupled."""
    choice = choose_adam(options or AdamOptions(), machine or detect_capabilities())
    _log.info("using %s because %s", choice.implementation, choice.reason)
    match choice.implementation:
        case Implementation.FUSED:
            return FairseqAdam(params, lr, betas, eps, weight_decay, fp16_stats=choice.fp16_stats)
        case Implementation.PLAIN:
            return FairseqAdam(params, lr, betas, eps, weight_decay, fused=False)
        case Implementation.RADAM:
            return RAdam(params, lr, betas, eps, weight_decay, decoupled_weight_decay=True, fused=False)
        case Implementation.HABANA:
            vendor = import_module("habana_frameworks.torch.hpex.optimizers")
            return vendor.FusedAdamW(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
