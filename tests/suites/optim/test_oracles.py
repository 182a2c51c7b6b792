"""The oracles against torch.optim and worked examples, and what they leave unspecified."""

import pytest
import torch
from torch.testing import assert_close

from harness import Unsupported
from suites.optim import oracles
from suites.optim.running import run_program

OPTIONS = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.2}
BARE = {"lr": 1.0, "betas": (0.5, 0.75), "weight_decay": 0.0}


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def last(oracle, start, *gradients, **options):
    return oracle(params=[start], steps=[[gradient] for gradient in gradients], **BARE | options)[-1][0]


@pytest.mark.parametrize(
    ("oracle", "kind", "options"),
    [
        (oracles.adam, torch.optim.Adam, {"amsgrad": True, "maximize": True}),
        (oracles.adamw, torch.optim.AdamW, {}),
        (oracles.radam, torch.optim.RAdam, {"decoupled": False}),
    ],
)
def test_an_oracle_follows_torch_through_every_kind_of_step(oracle, kind, options):
    torch.manual_seed(0)
    params, *steps = ([torch.randn(2, 3).double(), torch.randn(4).double()] for _ in range(12))
    steps[2][1] = None
    steps[4:4] = ["resume", {"lr": 0.03}]
    groups = [{"params": [0]}, {"params": [1], "betas": (0.5, 0.8)}]
    args = {"steps": steps, "groups": groups, "zero_element": True, "reuse_buffers": True} | OPTIONS | options
    wanted = oracle(params=params, **args)
    assert_close(run_program(kind, params, **args)().result, wanted, rtol=0, atol=1e-12)


def test_fairseq_adds_eps_before_the_bias_correction():
    # sqrt(v) is 1 before the correction and 2 after it.
    assert_close(last(oracles.fairseq_adam, doubles(0), doubles(2), eps=1.0), doubles(-2 / 4))
    assert_close(last(oracles.adamw, doubles(0), doubles(2), eps=1.0), doubles(-2 / 3))


def test_adabelief_divides_by_the_surprise():
    # m is 2, so s is (4 - 2)^2 / 4 + 3, and 16 once corrected.
    assert_close(last(oracles.adabelief, doubles(0), doubles(4), eps=3.0), doubles(-4 / (4 + 3)))


def test_stable_adamw_slows_down_when_the_gradient_jumps():
    # After 0 and then 1, m is 2/3 and v is 4/7: the step is m / sqrt(v), over an RMS of 1 / sqrt(v).
    assert_close(last(oracles.stable_adamw, doubles(0), doubles(0), doubles(1), eps=1e-12), doubles(-2 / 3))


def test_adamp_drops_the_radial_part_only_of_an_orthogonal_gradient():
    start, options = doubles([0.6, 0.8]), {"eps": 1e-12, "weight_decay": 0.5}
    tangent = doubles([1, -1]) + 0.2 * start
    assert_close(last(oracles.adamp, start, doubles([4, -3]), **options), 0.95 * start - tangent)
    assert_close(last(oracles.adamp, start, doubles([4, 3]), **options), 0.5 * start - 1)


def test_adamp_is_unspecified_at_its_threshold():
    at_threshold = last(oracles.adamp, doubles([1, 0]), doubles([1, 1]), eps=1e-12, delta=1.0)
    assert at_threshold.isnan().all()


@pytest.mark.parametrize(("dtype", "tied"), [(torch.float32, 1), (torch.float16, 2), (torch.bfloat16, 3)])
def test_lion_is_unspecified_only_within_the_rounding_of_a_tie(dtype, tied):
    start = torch.full((5,), 0.7, dtype=dtype).double()
    # The first step leaves a momentum of 1, except where the gradient is always 0.
    moved = last(oracles.lion, start, doubles(4, 4, 4, 4, 0), doubles(-1, -1.01, -1.1, -2, 0)) - start
    assert_close(moved, doubles(*[torch.nan] * tied, *[0] * (5 - tied)), equal_nan=True)


def test_a_group_may_count_the_steps_that_a_parameter_missed():
    assert_close(last(oracles.adamw, doubles(0), None, doubles(1)), doubles(-1))
    by_group = last(oracles.adamw, doubles(0), None, doubles(1), counts_by_group=True)
    assert_close(by_group, doubles(-(2 / 3) / (4 / 7) ** 0.5))


def test_a_run_reports_the_defaults_by_the_oracles_names():
    defaults = run_program(torch.optim.RAdam, [doubles(0)], [[doubles(1)]])().defaults
    assert defaults.items() >= {"lr": 1e-3, "decoupled": False}.items()


def test_an_option_that_a_class_lacks_is_not_swallowed():
    with pytest.raises(Unsupported, match="no nesterov=True"):
        run_program(torch.optim.Adam, [doubles(0)], [], nesterov=True)
