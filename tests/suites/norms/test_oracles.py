"""Pins the oracles to values worked out on paper, and to torch's own layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from suites.norms import abn, abn_steps, groups, rows


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def test_rms_norm_in_both_forms():
    x, weight = tensor([[1, -7]]), tensor([2, 3])  # The root mean square is 5.
    assert_close(rows.rms_norm_oracle(x, weight, 0), tensor([[0.4, -4.2]]))
    assert_close(rows.rms_norm_oracle(x, weight, 0, "gemma"), tensor([[0.6, -5.6]]))
    assert_close(rows.rms_norm_oracle(x, None, 75), tensor([[0.1, -0.7]]))


def test_fused_add_rms_norm_normalises_the_sum():
    result = rows.fused_add_rms_norm_oracle(tensor([[3, -3]]), tensor([[-2, -4]]), None, 0)
    assert_close(result, {"output": tensor([[0.2, -1.4]]), "sum": tensor([[1, -7]])})


def test_layer_norm_uses_the_biased_variance():
    result = rows.layer_norm_oracle(tensor([[1, 2, 3]]), tensor([1, 1, 2]), tensor([0, 5, 0]), 1 / 3)
    assert_close(result, tensor([[-1, 5, 2]]))


@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 5), (2, 6, 3, 2, 2)])
def test_group_norm_is_torchs(shape):
    arguments = (randn(*shape), 2, randn(6), randn(6).flip(0), 0.1)
    assert_close(groups.group_norm_oracle(*arguments), F.group_norm(*arguments))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["leaky_relu", "elu"])
def test_abn_is_torchs_batch_norm_with_an_absolute_weight(training, activation):
    x, weight, bias = randn(4, 3, 5), tensor([1, -2, 0.5]), randn(3)
    mean, var = tensor([0.1, 0.2, 0.3]), tensor([1, 2, 3])
    result = abn.inplace_abn_oracle(x, weight, bias, mean, var, training, 0.3, 0.1, activation, 0.2)
    u = F.batch_norm(x, mean, var, weight.abs() + 0.1, bias, training, 0.3, 0.1)
    assert_close(result, {"output": getattr(F, activation)(u, 0.2), "running_mean": mean, "running_var": var})


@pytest.mark.parametrize("activation", ["leaky_relu", "elu"])
def test_the_eight_steps_compose_to_autograds_gradients(activation):
    leaves = [t.requires_grad_() for t in (randn(4, 3, 5), tensor([1, -2, 0.5]), randn(3))]
    param, dz = 0.1 if activation == "leaky_relu" else 1.0, randn(4, 3, 5).flip(0)
    output = abn.inplace_abn_oracle(*leaves, None, None, True, 0.1, 0.01, activation, param)["output"]
    expected = torch.autograd.grad(output, leaves, dz)

    x, weight, bias = (leaf.detach() for leaf in leaves)
    options = (param,) if activation == "leaky_relu" else ()
    moments = abn_steps.mean_var_oracle(x)
    u = abn_steps.forward_oracle(x, **moments, weight=weight, bias=bias, eps=0.01)
    z = getattr(abn_steps, f"{activation}_forward_oracle")(u, *options)
    undone = getattr(abn_steps, f"{activation}_backward_oracle")(z, dz, *options)
    sums = abn_steps.edz_eydz_oracle(**undone, weight=weight, bias=bias, eps=0.01)
    dx = abn_steps.backward_oracle(**undone, var=moments["var"], weight=weight, bias=bias, **sums, eps=0.01)
    assert_close((z, dx, sums["eydz"] * weight.sign(), sums["edz"]), (output, *expected))


def test_elu_has_no_inverse_at_minus_one():
    result = abn_steps.elu_backward_oracle(tensor([2, -0.5, -1]), tensor([4, 4, 4]))
    expected = {"z": tensor([2, math.log(0.5), math.nan]), "dz": tensor([4, 2, math.nan])}
    assert_close(result, expected, equal_nan=True)
