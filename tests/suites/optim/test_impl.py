"""What the engine's check of `impl` cannot see: training loops, checkpoints and refusals.

On a GPU these run the fused kernel, and elsewhere the torch path.
"""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from impl import optim

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = ["Adam", "AdamW", "FairseqAdam", "RAdam", "AdaBelief", "AdamP", "StableAdamW", "Lion"]
KINDS = [getattr(optim, name) for name in NAMES]
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """Threads that wait for each other make thousands of tiny calls crawl on a busy machine."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape).to(DEVICE, dtype))


def step(optimizer, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)
    optimizer.step()


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


def loss_curve(kind, steps, **options):
    """A small network learns another's outputs, under a one-cycle schedule that moves lr and beta1."""
    torch.manual_seed(0)
    teacher, model = (nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)).to(DEVICE) for _ in "ab")
    optimizer = kind(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    losses = []
    for x in torch.randn(steps, 32, 8).to(DEVICE):
        loss = nn.functional.mse_loss(model(x), teacher(x).detach())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def test_adamw_tracks_torchs_loss_curve_for_500_steps():
    ours, theirs = (loss_curve(kind, 500, weight_decay=0.1) for kind in (optim.AdamW, torch.optim.AdamW))
    assert ours[-1] < ours[0] / 100
    assert_close(ours, theirs, rtol=1e-4, atol=0)
    # The bound tells rules apart: a tenth more weight decay is outside it.
    assert not torch.allclose(loss_curve(optim.AdamW, 500, weight_decay=0.11), theirs, rtol=1e-4, atol=0)


@every_kind
def test_each_optimizer_learns_under_a_scheduler(kind):
    losses = loss_curve(kind, 100)
    assert losses[-10:].mean() < losses[:10].mean() * 0.7


@every_kind
def test_grad_scaler_unscales_and_skips_an_overflow(kind):
    weight = parameter(3, 4)
    twin = copy.deepcopy(weight)
    scaled, plain, scaler = kind([weight]), kind([twin]), torch.amp.GradScaler(DEVICE)
    for factor in (1.0, torch.inf, 3.0):
        scaled.zero_grad()
        scaler.scale((weight**3).sum() * factor).backward()
        scaler.step(scaled)
        scaler.update()
        if factor < torch.inf:
            plain.zero_grad()
            ((twin**3).sum() * factor).backward()
            plain.step()
    assert torch.equal(weight, twin)
    assert scaled.state[weight]["step"] == 2


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    before=st.integers(0, 7),
    scale=st.sampled_from([1.0, 1e-4, 1e3]),
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(kind, dtype, before, scale):
    weight = parameter(3, 4, dtype=dtype)
    unbroken = kind([weight], lr=0.01)
    for seed in range(before):
        step(unbroken, seed, scale)
    twin = copy.deepcopy(weight)
    resumed = kind([twin], lr=0.5)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    for optimizer in (unbroken, resumed):
        step(optimizer, before, scale)
    assert_close((twin, resumed.state[twin]), (weight, unbroken.state[weight]), rtol=0, atol=0)
    assert resumed.state[twin]["exp_avg"].dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {"amsgrad": True}), ("AdamW", {}), ("RAdam", {"weight_decay": 0.1})]
)
def test_checkpoints_pass_to_and_from_torch(name, options):
    weight = parameter(3, 4)
    twin = copy.deepcopy(weight)
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    unbroken, moved = theirs([weight], lr=0.1, **options), theirs([twin], lr=0.1, **options)
    for seed, kind in enumerate([ours, theirs] * 4):
        saved, moved = through_a_file(moved.state_dict()), kind([twin])
        moved.load_state_dict(saved)
        step(unbroken, seed)
        step(moved, seed)
    assert_close(twin, weight)


def test_loading_copies_the_moments():
    first, second = (optim.Adam([parameter(3)]) for _ in "ab")
    step(first, 0)
    before = copy.deepcopy(first.state_dict())
    second.load_state_dict(first.state_dict())
    step(second, 1)
    assert_close(first.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize(("shapes", "said"), [([(4,), (3,)], "in the order"), ([(3,)], "groups hold")])
def test_a_checkpoint_of_other_parameters_is_refused(shapes, said):
    saved, other = optim.Adam([parameter(3), parameter(4)]), optim.Adam([parameter(*s) for s in shapes], 0.5)
    step(saved, 0)
    with pytest.raises(ValueError, match=said):
        other.load_state_dict(saved.state_dict())
    assert (other.param_groups[0]["lr"], other.state) == (0.5, {})


@every_kind
def test_a_closure_is_run_with_gradients_and_its_loss_returned(kind):
    weight = parameter(3)
    start, optimizer = weight.detach().clone(), kind([weight])

    def closure():
        weight.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert (weight < start).all()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"lr": float("nan")}, "lr=nan"),
        ({"eps": -1.0}, "eps=-1.0"),
        ({"betas": (0.9, 1.0)}, "betas="),
        ({"fp16_stats": True, "fused": False}, "fp16_stats"),
        ({"fp16_stats": True, "amsgrad": True}, "fp16_stats"),
    ],
)
def test_bad_options_are_refused_in_any_group(options, said):
    with pytest.raises(ValueError, match=said):
        optim.Adam([parameter(3)], **options)
    with pytest.raises(ValueError, match=said):
        optim.Adam([{"params": [parameter(3)], **options}])


def test_a_complex_parameter_is_refused():
    with pytest.raises(ValueError, match="real floating-point"):
        optim.Adam([parameter(3, dtype=torch.complex64)])


def test_a_refused_step_changes_nothing():
    dense, sparse = parameter(3), parameter(3)
    dense.grad, sparse.grad = torch.ones_like(dense), torch.ones_like(sparse).to_sparse()
    start, optimizer = dense.detach().clone(), optim.Adam([dense, sparse])
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert torch.equal(dense, start)
    assert not optimizer.state


@pytest.mark.parametrize("option", ["fused", "fp16_stats"])
def test_the_kernel_is_not_silently_replaced_when_it_is_asked_for(option):
    with pytest.raises(RuntimeError, match="CUDA tensors"):
        step(optim.Adam([nn.Parameter(torch.zeros(3))], **{option: True}), 0)
