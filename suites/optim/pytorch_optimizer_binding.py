"""How pytorch-optimizer spells the optimizers. Its Adam and AdamW are torch's own, and so are left out."""

from typing import Any

import torch

from harness import Binding, lookup

from .running import Call, run_program

# Any optimizer's constructor imports Dynamo. Named here, it is imported once and not in every fresh worker.
binding = Binding("pytorch-optimizer", module="pytorch_optimizer", on_host=True, imports=["torch._dynamo"])


def adds_eps_first(kind: type) -> bool:
    """AdamP's paper leaves open which side of the bias correction eps is on, and no signature tells.

    With these numbers one step moves the weight by 1 / (1 + 1 / 0.1) if eps comes first, and else by 1 / 2.
    """
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    kind([weight], lr=1.0, betas=(0.5, 0.99), eps=1.0).step()
    return abs(weight.item() + 1 / 11) < 1e-4


@binding.op("radam")
def radam(**args: Any) -> Call:
    return run_program(lookup("pytorch_optimizer.RAdam"), built_in={"decoupled": True}, **args)


@binding.op("adabelief")
def adabelief(**args: Any) -> Call:
    return run_program(lookup("pytorch_optimizer.AdaBelief"), **args)


@binding.op("adamp")
def adamp(**args: Any) -> Call:
    kind = lookup("pytorch_optimizer.AdamP")
    return run_program(kind, built_in={"eps_before_correction": adds_eps_first(kind)}, **args)


@binding.op("stable_adamw")
def stable_adamw(**args: Any) -> Call:
    return run_program(lookup("pytorch_optimizer.StableAdamW"), **args)


@binding.op("lion")
def lion(**args: Any) -> Call:
    return run_program(lookup("pytorch_optimizer.Lion"), **args)
