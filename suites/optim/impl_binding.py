"""How `impl` spells the optimizers."""

from contextlib import AbstractContextManager
from typing import Any

from harness import Binding, Unsupported, lookup

from .running import Call, run_program
from .selection import MACHINES

fusible = Binding("impl", module="impl")
torch_only = Binding("impl", module="impl")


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
