"""The choice of Adam over its whole truth table, and the factory that builds it."""

import dataclasses
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch

from impl import optim
from impl.optim import AdamOptions, Capabilities, Implementation, build_adam, choose_adam
from suites.optim.selection import chosen

FLAGS = ["use_old_adam", "tpu", "fp16_adam_stats", "use_habana", "use_fused_adam"]
MACHINES = [Capabilities(cuda=c, fused=f, habana=h) for c, f, h in itertools.product([False, True], repeat=3)]
OPTIONS = [
    AdamOptions(fallback=fallback, **dict(zip(FLAGS, flags, strict=True)))
    for fallback in ("adam", "radam")
    for flags in itertools.product([False, True], repeat=len(FLAGS))
]
GPU = Capabilities(cuda=True, fused=True)
HABANA = AdamOptions(use_habana=True, use_fused_adam=True)


def outcome(options, machine):
    try:
        choice = choose_adam(options, machine)
    except (ImportError, NotImplementedError) as error:
        return f"raises {type(error).__name__}"
    return choice.implementation + " with fp16 statistics" * choice.fp16_stats


def test_every_row_of_the_truth_table():
    rows = list(itertools.product(OPTIONS, MACHINES))
    assert len(rows) == 512
    for options, machine in rows:
        can_fuse = machine.cuda and machine.fused
        wanted = chosen(can_fuse, habana_installed=machine.habana, **dataclasses.asdict(options))
        assert outcome(options, machine) == wanted, (options, machine)


@pytest.mark.parametrize(
    ("options", "machine", "name", "reason"),
    [
        (AdamOptions(), GPU, "fused Adam", "CUDA device and Triton"),
        (AdamOptions(), Capabilities(fused=True), "plain Adam", "no CUDA"),
        (AdamOptions(), Capabilities(cuda=True), "plain Adam", "Triton is not installed"),
        (AdamOptions(use_old_adam=True), GPU, "plain Adam", "use_old_adam"),
        (AdamOptions(use_old_adam=True, fallback="radam"), GPU, "RAdam", "use_old_adam"),
        (AdamOptions(tpu=True, fallback="radam"), GPU, "plain Adam", "tpu"),
        (dataclasses.replace(HABANA, tpu=True), GPU, "plain Adam", "tpu"),
        (HABANA, dataclasses.replace(GPU, habana=True), "Habana's FusedAdamW", "use_habana"),
    ],
)
def test_a_choice_gives_its_reason(options, machine, name, reason):
    choice = choose_adam(options, machine)
    assert choice.implementation == name
    assert reason in choice.reason


def test_errors_say_what_stood_in_the_way():
    with pytest.raises(NotImplementedError, match="plain Adam was chosen because tpu is set"):
        choose_adam(AdamOptions(tpu=True, fp16_adam_stats=True), GPU)
    with pytest.raises(ImportError, match="habana_frameworks"):
        choose_adam(HABANA, GPU)
    with pytest.raises(ValueError, match="'adam' or 'radam'"):
        AdamOptions(fallback="sgd")


@pytest.fixture
def vendor(monkeypatch):
    """torch's AdamW where Habana keeps its own, which takes the same arguments."""
    module = SimpleNamespace(FusedAdamW=torch.optim.AdamW, __spec__=None)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpex.optimizers", module)


@pytest.mark.usefixtures("vendor")
def test_the_factory_builds_what_was_chosen():
    kinds = {
        Implementation.FUSED: (optim.FairseqAdam, None),
        Implementation.PLAIN: (optim.FairseqAdam, False),
        Implementation.RADAM: (optim.RAdam, False),
        Implementation.HABANA: (torch.optim.AdamW, None),
    }
    given = {"lr": 0.5, "betas": (0.1, 0.2), "eps": 0.3, "weight_decay": 0.4}
    for options, machine in itertools.product(OPTIONS, MACHINES):
        if not outcome(options, machine).startswith("raises"):
            built = build_adam([torch.zeros(1)], options, machine, **given)
            (group,) = built.param_groups
            assert (type(built), group["fused"]) == kinds[choose_adam(options, machine).implementation]
            assert group.get("fp16_stats", False) == options.fp16_adam_stats
            assert group.items() >= (given | {"decoupled_weight_decay": True}).items()


@pytest.mark.skipif(optim.detect_capabilities().habana, reason="Habana's package is installed")
def test_the_habana_branch_imports_the_vendors_package():
    with pytest.raises(ModuleNotFoundError, match="habana_frameworks"):
        build_adam([torch.zeros(1)], HABANA, Capabilities(habana=True))


def test_the_default_works_on_this_machine():
    weight = torch.zeros(3)
    weight.grad = torch.ones(3)
    build_adam([weight], lr=0.1).step()
    torch.testing.assert_close(weight, torch.full((3,), -0.1))
