"""`impl`'s optimizers stand in for torch's: each test does the same thing to both, and compares."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from impl import optim

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHARED = ["Adam", "AdamW", "RAdam"]
OTHERS = ["FairseqAdam", "AdaBelief", "AdamP", "StableAdamW", "Lion"]
shared = pytest.mark.parametrize("name", SHARED)
every_class = pytest.mark.parametrize("name", SHARED + OTHERS)


def parameter():
    return nn.Parameter(torch.linspace(-1, 2, 6, device=DEVICE).view(2, 3))


def train(optimizer, steps=8):
    """Enough steps to leave RAdam's warm-up. Returns the parameter."""
    (param,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        param.grad = (3 * param.detach()).sin() + 0.1
        optimizer.step()
    return param.detach()


def both(name, **options):
    return [getattr(module, name)([parameter()], **copy.deepcopy(options)) for module in (optim, torch.optim)]


def checkpoint(kind, **options):
    optimizer = kind([parameter()], lr=0.05, weight_decay=0.3, **options)
    train(optimizer)
    return optimizer.state_dict()


def assert_alike_after_loading(pair, saved):
    for optimizer in pair:
        optimizer.load_state_dict(copy.deepcopy(saved))
    assert_close(*map(train, pair))


@shared
def test_every_argument_of_torch_is_taken_in_its_place_and_with_its_default(name):
    ours = inspect.signature(getattr(optim, name)).parameters
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    assert set(theirs) <= set(ours)
    positional = [key for key, each in theirs.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    assert all(ours[key].default == each.default for key, each in theirs.items())
    our_defaults, their_defaults = (optimizer.defaults for optimizer in both(name))
    assert their_defaults.items() <= our_defaults.items()


@shared
@pytest.mark.parametrize(
    "options",
    [
        {"foreach": True, "capturable": False, "differentiable": False},
        {"foreach": False, "maximize": True},
        {"lr": torch.tensor(0.05), "foreach": False},
        {"lr": torch.tensor([0.05]), "foreach": False},
    ],
    ids=str,
)
def test_torchs_options_give_torchs_steps(name, options):
    assert_close(*map(train, both(name, **{"lr": 0.05, "weight_decay": 0.3, **options})))


@pytest.mark.parametrize(
    "options", [{"decoupled_weight_decay": True}, {"betas": (torch.tensor(0.8), torch.tensor(0.9))}], ids=str
)
def test_options_that_only_adam_has(options):
    assert_close(*map(train, both("Adam", lr=0.05, weight_decay=0.3, foreach=False, **options)))


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_classes_take_what_trainers_pass(name):
    kind = getattr(optim, name)
    given = kind([parameter()], lr=torch.tensor([0.25]), foreach=True, capturable=False, differentiable=False)
    assert torch.equal(train(given), train(kind([parameter()], lr=0.25)))


@every_class
@pytest.mark.parametrize("option", ["capturable", "differentiable"])
def test_a_value_that_cannot_be_honoured_is_refused_with_its_remedy(name, option):
    said = f"{option}=True: .*pass {option}=False"
    with pytest.raises(ValueError, match=said):
        getattr(optim, name)([parameter()], **{option: True})
    with pytest.raises(ValueError, match=said):
        getattr(optim, name)([{"params": [parameter()], option: True}])


@pytest.mark.parametrize("module", [optim, torch.optim])
@pytest.mark.parametrize(
    ("options", "error"),
    [({"fused": True, "foreach": True}, RuntimeError), ({"lr": torch.ones(2)}, ValueError)],
    ids=str,
)
def test_what_torch_refuses_is_refused_with_the_same_exception(module, options, error):
    with pytest.raises(error):
        module.AdamW([parameter()], **options)


def test_fairseqs_adam_stays_decoupled_as_adamw_does():
    optimizer = optim.FairseqAdam([parameter()])
    optimizer.load_state_dict(checkpoint(torch.optim.Adam))
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("source", [torch.optim.Adam, torch.optim.AdamW, optim.Adam, optim.AdamW])
def test_a_checkpoint_of_the_other_class_continues_as_in_torch(name, source):
    assert_alike_after_loading(both(name), checkpoint(source))


@shared
def test_a_checkpoint_of_an_old_torch_has_its_missing_options_off(name):
    saved = checkpoint(getattr(torch.optim, name))
    saved["state"][0]["step"] = int(saved["state"][0]["step"])
    (group,) = saved["param_groups"]
    saved["param_groups"] = [{key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}]
    assert_alike_after_loading(both(name, maximize=True), saved)


def test_a_checkpoint_of_a_capturable_optimizer_loads():
    saved = checkpoint(torch.optim.AdamW)
    ours, theirs = both("AdamW")
    theirs.load_state_dict(copy.deepcopy(saved))
    saved["param_groups"][0]["capturable"] = True
    ours.load_state_dict(saved)
    assert_close(train(ours), train(theirs))


@pytest.mark.parametrize("module", [optim, torch.optim])
def test_loading_keeps_names_and_state_that_belongs_to_no_parameter(module):
    saved = checkpoint(torch.optim.AdamW)
    saved["state"]["wrapper"] = {"calls": 3}
    optimizer = module.AdamW([("weight", parameter())])
    optimizer.load_state_dict(saved)
    assert optimizer.state["wrapper"] == {"calls": 3}
    assert optimizer.param_groups[0]["param_names"] == ["weight"]


@shared
def test_a_pickled_optimizer_continues_and_runs_step_hooks(name):
    pair, calls = both(name, lr=0.05), []
    for index, optimizer in enumerate(pair):
        train(optimizer)
        pair[index] = pickle.loads(pickle.dumps(optimizer))
        pair[index].register_step_post_hook(lambda *_, index=index: calls.append(index))
    assert_close(*map(train, pair))
    assert calls.count(0) == calls.count(1) == 8
