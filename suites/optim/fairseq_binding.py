"""How fairseq spells its Adam, and how it chooses one.

The package as a whole does not import on Python 3.11, so only the release's `optim/adam.py`,
`optim/fused_adam.py` and `optim/fairseq_optimizer.py` are run, unchanged.
"""

import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from harness import Binding, Unsupported, lookup

from .running import Call, run_program
from .selection import MACHINES, SWITCHES

binding = Binding(
    "fairseq",
    module="fairseq.optim",
    on_host=True,
    source_only=True,
    focus=["fairseq.optim.adam", "fairseq.optim.fused_adam", "fairseq.optim.fairseq_optimizer"],
)


def stand_in(name: str, **contents: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents)
    return module


@binding.shim(
    "`fairseq` and `fairseq.optim` are stood in for, as are the registry and configuration classes that "
    "`optim/adam.py` imports, omegaconf's among them",
    cpu_only=False,
    before_import=True,
)
def stand_in_for_the_parents() -> None:
    for name in ("fairseq", "fairseq.optim"):
        if not (spec := importlib.util.find_spec(name)):
            raise ImportError(f"the release has no {name}")
        sys.modules[name] = stand_in(name, __path__=spec.submodule_search_locations)
    for module in (
        stand_in("fairseq.utils"),
        stand_in("fairseq.dataclass", FairseqDataclass=object),
        stand_in("fairseq.dataclass.utils", gen_parser_from_dataclass=None),
        stand_in("omegaconf", II=str, OmegaConf=None, DictConfig=None),
    ):
        sys.modules[module.__name__] = module
    vars(sys.modules["fairseq.optim"]).update(
        FairseqOptimizer=importlib.import_module("fairseq.optim.fairseq_optimizer").FairseqOptimizer,
        register_optimizer=lambda *_, **__: lambda kind: kind,
    )


@binding.shim(
    "in `adam_selection`, each machine's GPU and apex are pretended; the optimizer chosen takes no step",
    cpu_only=False,
)
def prepare_to_pretend() -> None:
    """torch's first optimizer imports modules that must not see the pretence."""
    torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])


@binding.op("fairseq_adam")
def fairseq_adam(**args: Any) -> Call:
    return run_program(lookup("fairseq.optim.adam.Adam"), **args)


def choice_on(chooser: type, settings: SimpleNamespace, cuda: bool, fused: bool) -> str:
    apex = {name: stand_in(name, FusedAdam=object) for name in ("apex", "apex.optimizers", "fused_adam_cuda")}
    with (
        mock.patch.dict(sys.modules, apex if fused else dict.fromkeys(apex)),
        mock.patch.object(torch.cuda, "is_available", lambda: cuda),
    ):
        try:
            chosen = chooser(settings, [torch.nn.Parameter(torch.zeros(1))]).optimizer
        except NotImplementedError:
            return "raises NotImplementedError"
    names = {"Adam": "plain Adam", "FusedAdam": "fused Adam", "FusedAdamV1": "fused Adam"}
    name = names.get(type(chosen).__name__, type(chosen).__name__)
    return name + " with fp16 statistics" * getattr(chosen, "use_fp16_stats", False)


@binding.op("adam_selection")
def adam_selection(**options: Any) -> dict[str, str]:
    if options.keys() - set(SWITCHES):
        raise Unsupported("only forks of fairseq have these options")
    chooser = lookup("fairseq.optim.adam.FairseqAdam")
    config = getattr(sys.modules[chooser.__module__], "FairseqAdamConfig", None)
    for name in options:
        if not hasattr(config, name):
            raise Unsupported(f"it has no {name}")
    settings = SimpleNamespace(lr=[1e-3], adam_betas="(0.9, 0.999)", adam_eps=1e-8, weight_decay=0.0)
    # `tpu` has no default here: it refers to the trainer's option, which is off.
    vars(settings).update({name: getattr(config, name, False) is True for name in SWITCHES} | options)
    return {name: choice_on(chooser, settings, *machine) for name, machine in MACHINES.items()}
