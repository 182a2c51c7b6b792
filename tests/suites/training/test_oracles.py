"""Pins the oracles to torch's own ops and, where it has none, to the same result by another road."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from suites.activations.gated import geglu_oracle, swiglu_oracle
from suites.activations.softmax import softmax_oracle
from suites.losses import oracles
from suites.positions.rope import rope_oracle

TARGET = torch.tensor([4, -100, 0, 2])


def randn(*shape, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def assert_same(ours, theirs, *inputs):
    """In value, and in the gradient of each input."""
    assert_close(ours, theirs)
    upstream = randn(*theirs.shape, seed=9)
    gradients = [torch.autograd.grad(each, inputs, upstream, retain_graph=True) for each in (ours, theirs)]
    assert_close(*gradients)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, randn(5).detach().abs()])
@pytest.mark.parametrize(
    ("logits", "target"),
    [
        (randn(4, 5), TARGET),
        (randn(4, 5), randn(4, 5, seed=1).detach().softmax(-1)),
        (randn(2, 5, 2), TARGET.view(2, 2)),
    ],
)
def test_cross_entropy_is_torch_s(logits, target, weight, smoothing, reduction):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    ours = oracles.cross_entropy(logits, target, class_weight=weight, **options)["loss"]
    assert_same(ours, F.cross_entropy(logits, target, weight, **options), logits)


def test_a_scale_a_soft_cap_and_a_z_loss_apply_in_that_order():
    logits = randn(4, 5)
    capped = 1.5 * torch.tanh(3 * logits / 1.5)
    z_loss = 0.1 * capped[TARGET >= 0].logsumexp(-1).square().mean()
    ours = oracles.cross_entropy(
        logits, TARGET, logit_scale=3, softcap=1.5, lse_square_scale=0.1, return_z_loss=True
    )
    assert_same(ours["loss"], F.cross_entropy(capped, TARGET) + z_loss, logits)
    assert_close(ours["z_loss"], z_loss)


def test_the_metrics_leave_out_ignored_rows():
    logits = torch.eye(5)[[4, 1, 0, 3]]
    ours = oracles.cross_entropy(logits, TARGET, return_token_accuracy=True, return_predicted_tokens=True)
    assert ours["predicted_tokens"].tolist() == [4, -1, 0, 3]
    assert ours["token_accuracy"].item() == pytest.approx(2 / 3)


def test_linear_cross_entropy_projects_and_shifts():
    inputs = x, weight, bias = randn(2, 2, 3), randn(5, 3), randn(5)
    ours = oracles.linear_cross_entropy(x, weight, TARGET.view(2, 2), bias, shift=True)["loss"]
    assert_same(ours, F.cross_entropy(F.linear(x[:, 0], weight, bias), TARGET[1::2]), *inputs)


@pytest.mark.filterwarnings("ignore:reduction. 'mean'")
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_is_torch_s(reduction, log_target):
    x, teacher = randn(4, 5), randn(4, 5, seed=1)
    log_q = x.log_softmax(-1)
    target = teacher.log_softmax(-1) if log_target else teacher.softmax(-1)
    theirs = F.kl_div(log_q, target, reduction=reduction, log_target=log_target)
    assert_same(oracles.kl_div(log_q, target, reduction, log_target), theirs, x, teacher)
    assert_same(oracles.kl_div(x, teacher, reduction, log_target, from_logits=True), theirs, x)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_jsd_is_made_of_torch_s_kl_divergences(beta):
    def kl(p, q):
        return F.kl_div(q.log(), p, reduction="batchmean")

    x, teacher = randn(4, 5), randn(4, 5, seed=1)
    q, p = x[TARGET >= 0].softmax(-1), teacher[TARGET >= 0].softmax(-1)
    m = beta * p + (1 - beta) * q
    theirs = {0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, m) + (1 - beta) * kl(q, m))
    assert_same(oracles.jsd(x, teacher, beta, from_logits=True, labels=TARGET), theirs, x, teacher)


def test_near_the_uniform_distribution_the_oracle_loses_what_torch_does_and_little_more():
    """torch's error there is the rounding of log(n), on a true value of 1e-12."""
    errors = {"torch": [], "oracle": []}
    for seed in range(20):
        x, teacher = ((1e-6 * randn(3, 24, seed=2 * seed + side)).detach().float() for side in (0, 1))
        truth = oracles.kl_div(x.double(), teacher.double(), "batchmean", from_logits=True)
        errors["torch"].append(
            F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="batchmean") - truth
        )
        errors["oracle"].append(oracles.kl_div(x, teacher, "batchmean", from_logits=True) - truth)
    rounding = torch.finfo(torch.float32).eps * math.log(24)
    assert 0.1 * rounding < max(map(abs, errors["torch"])) < 3 * min(map(abs, errors["oracle"]))
    assert max(map(abs, errors["oracle"])) < 2 * rounding


def test_the_activations_are_torch_s():
    gate, up = randn(3, 5), randn(3, 5, seed=1)
    assert_same(swiglu_oracle(gate, up, 0.7, 1.3), F.silu(0.7 * gate) * up * 1.3, gate, up)
    for approximate in ("tanh", "none"):
        assert_same(geglu_oracle(gate, up, approximate), F.gelu(gate, approximate=approximate) * up, gate, up)
    assert_same(softmax_oracle(gate, dim=0), gate.softmax(0), gate)
    assert_same(softmax_oracle(gate, masked=2), F.pad(gate[:, 2:].softmax(-1), (2, 0)), gate)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_each_pair_by_a_complex_number(interleaved):
    q, angles = randn(1, 5, 2, 8), randn(9, 3).detach()
    pairs = (q[..., 0:6:2], q[..., 1:6:2]) if interleaved else (q[..., :3], q[..., 3:6])
    turned = torch.complex(*pairs) * torch.exp(1j * angles[[4, 5, 0, 1, 2], None])
    parts = torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2)
    packed = {"offsets": torch.tensor([4, 0]), "cu_seqlens": torch.tensor([0, 2, 5])}
    ours, _ = rope_oracle(q, q, angles.cos(), angles.sin(), "bthd", interleaved, **packed)
    assert_same(ours, torch.cat([parts, q[..., 6:]], -1), q)
