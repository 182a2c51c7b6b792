"""How `impl` spells the optimizers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from harness import Binding, Unsupported, lookup

from .running import Call, give_gradients, run_program
from .selection import MACHINES

fusible = Binding("impl", module="impl")
torch_only = Binding("impl", module="impl")
kernels_only = Binding("impl", module="impl")


@fusible.form("Triton kernels")
def triton_kernels() -> AbstractContextManager[None]:
    if not lookup("impl.dispatch.has_triton")():
        raise Unsupported("Triton is not installed")
    return lookup("impl.dispatch.forced")("triton")


@fusible.op("adam")
def adam(**args: Any) -> Call:
    return run_program(lookup("impl.optim.Adam"), **args)


@fusible.op("adamw")
def adamw(**args: Any) -> Call:
    return run_program(lookup("impl.optim.AdamW"), **args)


@fusible.op("fairseq_adam")
def fairseq_adam(**args: Any) -> Call:
    return run_program(lookup("impl.optim.FairseqAdam"), **args)


@fusible.op("radam")
def radam(**args: Any) -> Call:
    return run_program(lookup("impl.optim.RAdam"), **args)


@kernels_only.op("optim.adamw_fp16_stats")
def adamw_fp16_stats(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    scales: tuple[float, float],
    count: int,
    **options: Any,
) -> list[dict[str, Tensor]]:
    leaves = [torch.nn.Parameter(param) for param in params]
    optimizer = lookup("impl.optim.AdamW")(leaves, fp16_stats=True, **options)
    saved = {
        index: {"step": count, "exp_avg": first, "exp_avg_sq": second, "scales": torch.tensor(scales)}
        for index, (first, second) in enumerate(zip(firsts, seconds, strict=True))
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": saved})
    give_gradients(leaves, grads, zero_element=False, reuse=False)
    with triton_kernels():
        optimizer.step()
    names = {"first": "exp_avg", "second": "exp_avg_sq", "scales": "scales"}
    return [
        {"param": leaf.detach(), **{ours: optimizer.state[leaf][theirs] for ours, theirs in names.items()}}
        for leaf in leaves
    ]


@torch_only.op("adabelief")
def adabelief(**args: Any) -> Call:
    return run_program(lookup("impl.optim.AdaBelief"), **args)


@torch_only.op("adamp")
def adamp(**args: Any) -> Call:
    return run_program(lookup("impl.optim.AdamP"), **args)


@torch_only.op("stable_adamw")
def stable_adamw(**args: Any) -> Call:
    return run_program(lookup("impl.optim.StableAdamW"), **args)


@torch_only.op("lion")
def lion(**args: Any) -> Call:
    return run_program(lookup("impl.optim.Lion"), **args)


@torch_only.op("adam_selection")
def adam_selection(habana_installed: bool = False, **options: Any) -> dict[str, str]:
    def on(cuda: bool, fused: bool) -> str:
        machine = lookup("impl.optim.Capabilities")(cuda=cuda, fused=fused, habana=habana_installed)
        try:
            choice = lookup("impl.optim.choose_adam")(lookup("impl.optim.AdamOptions")(**options), machine)
        except (NotImplementedError, ImportError) as error:
            return f"raises {type(error).__name__}"
        return f"{choice.implementation}" + " with fp16 statistics" * choice.fp16_stats

    return {name: on(*machine) for name, machine in MACHINES.items()}
