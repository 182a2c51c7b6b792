"""The judge and the status table, on tensors and plain functions. No worker runs here."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks.rewrites.__main__ import alarms
from benchmarks.rewrites.in_process import Functions, findings
from benchmarks.rewrites.pairs import REWRITES, in_float32
from harness import Floats, Op
from harness.cases import magnitudes
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.judge.comparators import within_jitter
from harness.judge.judgement import Judgement, values_of
from harness.judge.status import most_telling, status
from harness.judge.summaries import summary
from harness.model.states import State, Status
from harness.strategies import alike, shapes
from harness.suite.loading import Suites
from harness.trial.run import run_trial
from harness.worker.outcome import PassResult

RIGHT, WRONG = Judgement(State.RIGHT, excess=0.1), Judgement(State.WRONG, excess=50)
either_reference = pytest.mark.parametrize("with_oracle", [True, False], ids=["oracle", "no oracle"])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        *[(RIGHT, state, "regressed") for state in (WRONG, "raised", "refused", "crashed", "hung", "unsupported")],
        *[(state, RIGHT, "fixed") for state in (WRONG, "raised", "crashed", "refused")],
        *[(state, WRONG, "regressed") for state in ("refused", "unsupported", "raised", "skipped")],
        (WRONG, "refused", "changed"),
        ("unsupported", RIGHT, "changed"),
        (WRONG, WRONG, "pre-existing"),
        ("raised", "raised", "pre-existing"),
        (RIGHT, RIGHT, "changed"),
        ("refused", "refused", "not-checked"),
        (RIGHT, "gap", "not-checked"),
        ("gap", WRONG, "not-checked"),
        (Judgement(State.RIGHT, excess=0.9), Judgement(State.WRONG, excess=1.1), "changed"),
        (Judgement(State.WRONG, excess=1.1), Judgement(State.RIGHT, excess=0.9), "changed"),
        (None, RIGHT, "same"),
        (None, "refused", "not-checked"),
        (None, "crashed", "regressed"),
    ],
)  # fmt: skip
def test_the_status_table(old, new, expected):
    old, new = (Judgement(State(side)) if isinstance(side, str) else side for side in (old, new))
    assert status(old, new, same_values=False) == expected


def test_the_same_bits_are_the_same():
    assert status(RIGHT, RIGHT, same_values=True) is Status.SAME


def test_a_newly_wrong_output_does_not_hide_behind_an_old_one():
    assert status(*most_telling([[WRONG, RIGHT], [WRONG, WRONG]]), False) is Status.REGRESSED


def test_a_memory_fault_that_is_gone_does_not_call_the_values_right():
    stray, clean = Judgement(State.WRONG, "writes out of bounds"), Judgement(State.RIGHT, "clean")
    assert summary(Status.FIXED, stray, clean) == "clean (before: writes out of bounds)"
    assert summary(Status.FIXED, Judgement(State.WRONG, "NaN"), RIGHT) == "right (before: NaN)"


@pytest.mark.parametrize(
    ("second", "again", "jitter"),
    [(1.02, 1.01, True), (1.02, 1.0, False), (1e30, 1.01, False), (math.nan, 1.01, False)],
)
def test_jitter_at_the_edge_of_a_tolerance_is_not_put_down_to_poison(second, again, jitter):
    runs = (
        PassResult(State.RETURNED, tensors={"x": torch.tensor([value])}) for value in (1.0, second, again)
    )
    assert within_jitter(*runs) == jitter


def judged(old, new, with_oracle=True, shape=(4, 256), dtype="float32", values="", magnitude=0, aspect="forward", seed=0, **contract):  # fmt: skip
    """The result of one case. With an oracle, that is the old function."""
    op = Op("op", st.nothing(), old if with_oracle else None, **contract)
    args = {"x": Floats(shape, grad=aspect == "backward")}
    case = Case("op", args, InputClass(values=values), dtype, seed, magnitude=magnitude)
    return run_trial(Suites((), {"op": op}, ()), Functions(op, [old, new]), case, repeat=True).results[
        values_of(aspect)
    ]


def layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def two_pass(x):
    centred = x - x.sum(-1, keepdim=True) / x.shape[-1]
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def one_pass(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / (x.square().mean(-1, keepdim=True) - mean**2 + 1e-5).sqrt()


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(1, 4), st.integers(1, 300), st.integers(0, 2**31))
def test_a_correct_kernel_passes_however_ill_conditioned_the_case(rows, width, seed):
    result = judged(layer_norm, two_pass, shape=(rows, width), values="a large common offset", seed=seed)
    assert result.new.state is State.RIGHT


@either_reference
@pytest.mark.parametrize(("values", "magnitude"), [("any larger scale", 7), ("any common offset", 16)])
def test_a_gradient_from_a_saved_log_sum_exp_is_right(values, magnitude, with_oracle):
    rewrite = REWRITES["cross entropy from a saved log-sum-exp"]
    case = {"shape": (200, 8), "values": values, "magnitude": magnitude, "aspect": "backward"}
    assert judged(rewrite.old, rewrite.new, with_oracle, **case).new.state is State.RIGHT


def test_so_is_that_of_a_small_bias_beside_large_logits():
    rewrite = REWRITES["cross entropy from a saved log-sum-exp"]
    op = Op("op", st.nothing(), lambda x, bias: rewrite.old(x=x + bias))
    functions = Functions(op, [op.oracle, lambda x, bias: rewrite.new(x=x + bias)])
    args = {"x": Floats((1, 8), mean=1000, std=8, grad=False), "bias": Floats((8,))}
    for seed in range(20):
        trial = run_trial(
            Suites((), {"op": op}, ()), functions, Case("op", args, InputClass(), "float32", seed)
        )
        assert trial.results[values_of("backward")].new.state is State.RIGHT, seed


def test_that_allows_no_more_than_its_rounding():
    rewrite = REWRITES["cross entropy from a saved log-sum-exp"]
    case = {"shape": (200, 8), "values": "any larger scale", "magnitude": 7, "aspect": "backward"}
    assert judged(rewrite.old, lambda x: rewrite.new(x=x) * 1.0003, **case).new.state is State.WRONG


def test_a_message_has_the_digits_in_which_two_values_differ():
    scales = torch.tensor([[1e6], [1.0]])
    errors = torch.tensor([[1.0], [1.00002]])
    message = judged(lambda x: x * scales, lambda x: x * scales * errors, shape=(2, 8)).new.message
    actual, wanted = message.removeprefix("gives ").partition(";")[0].split(", expected ")
    assert actual != wanted
    assert float(actual) == pytest.approx(float(wanted), rel=1e-3)


def softmax(x):
    return x.softmax(-1)


def fp8(x):
    return x.to(torch.float8_e4m3fn)


def int8(x, rounded=torch.round):
    return rounded(x / x.abs().amax(-1, keepdim=True) * 127).to(torch.int8)


def dropout(x, p=0.25, kept=lambda x: x, mask_shape=None):
    """It draws other numbers than torch's own dropout does."""
    mask = torch.rand(mask_shape or x.shape).flip(-1) >= p
    return kept(x) * mask / 0.75


def torch_dropout(x):
    return functional.dropout(x, 0.25)


def unseeded_dropout(x, sign=1):
    generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(60))
    return sign * x * (torch.rand(x.shape, generator=generator) >= 0.25) / 0.75


def with_another_mask_in_backward(x):
    return dropout(x).detach() + dropout(x - x.detach())


SMALL_COLUMN = torch.tensor([1e-3, *[1.0] * 255])
FAULTS = {
    "bfloat16, 20% too large": (lambda x: 2 * x, lambda x: 2.4 * x, {"dtype": "bfloat16"}),
    "bfloat16, 6% too large": (lambda x: 2 * x, lambda x: 2.12 * x, {"dtype": "bfloat16"}),
    "fp8, off by 72%": (fp8, lambda x: fp8(1.72 * x), {}),
    "fp8, off by one step": (fp8, lambda x: fp8(1.1 * x), {}),
    "a peaked softmax with its small entries zeroed": (softmax, lambda x: softmax(x) * (softmax(x) > 0.01), {"dtype": "float16", "values": "peaked rows", "magnitude": 8}),
    "one small column, halved": (lambda x: x * SMALL_COLUMN.to(x), lambda x: x * SMALL_COLUMN.to(x) * (0.5 + 0.5 * (SMALL_COLUMN == 1)).to(x), {"dtype": "bfloat16"}),
    "cancellation in the variance": (layer_norm, one_pass, {"values": "a large common offset"}),
    "a wrong constant": (layer_norm, lambda x: layer_norm(x) * 1.0001, {}),
    "a rounded copy": (torch.clone, lambda x: x.nextafter(2 * x), {"exact": ["forward"]}),
    "a rounded copy, by its comparator": (torch.clone, lambda x: x.nextafter(2 * x), {"comparators": {"out*": "exact"}}),
    "a small gradient, 1% off": (lambda x: 1e-6 * x, lambda x: 1.01e-6 * x, {"aspect": "backward"}),
    "a quantiser that truncates": (int8, lambda x: int8(x, torch.trunc), {}),
    "a quantiser that truncates, in bfloat16": (int8, lambda x: int8(x, torch.trunc), {"dtype": "bfloat16"}),
    "an index off by one": (lambda x: x.argmax(-1), lambda x: x.argmax(-1) + 1, {}),
    "dropout that negates, with the same draws": (torch_dropout, lambda x: -torch_dropout(x), {}),
    "dropout that negates, with other draws": (torch_dropout, lambda x: dropout(x, kept=torch.neg), {}),
    "dropout 1% too large, with the same draws": (torch_dropout, lambda x: 1.01 * torch_dropout(x), {}),
    "dropout at another rate": (torch_dropout, lambda x: dropout(x, p=0.35), {}),
    "dropout that does not rescale": (torch_dropout, lambda x: 0.75 * dropout(x), {"dtype": "bfloat16"}),
    "dropout with one mask for all rows": (torch_dropout, lambda x: dropout(x, mask_shape=x.shape[-1:]), {}),
    "dropout with one mask for all calls": (torch_dropout, lambda x: x * (torch.rand(x.shape, generator=torch.Generator()) >= 0.25) / 0.75, {}),
    "dropout with another mask in backward": (torch_dropout, with_another_mask_in_backward, {"aspect": "backward"}),
}  # fmt: skip


@either_reference
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_a_regression_and_its_repair_is_no_pass(name, with_oracle):
    old, new, case = FAULTS[name]
    result = judged(old, new, with_oracle, **case)
    assert result.status is Status.REGRESSED, result.summary


def test_an_old_release_that_varies_by_itself_is_taken_to_be_random():
    assert judged(unseeded_dropout, unseeded_dropout, with_oracle=False).status in ("same", "changed")
    assert (
        judged(unseeded_dropout, lambda x: unseeded_dropout(x, -1), with_oracle=False).status == "regressed"
    )


def shuffled_sum(x):
    order = random.SystemRandom().sample(range(x.shape[-1]), x.shape[-1])
    return sum(x[:, order].unbind(-1))


def zero_gradient(x):
    return (x.exp() / x.exp().sum(-1, keepdim=True)).sum(-1)


HARMLESS = {
    "a quantiser that rounds ties away from zero": (lambda x: x.round().to(torch.int8), lambda x: (x.abs() + 0.5).floor().copysign(x).to(torch.int8), {"values": "ties"}),
    "a quantiser that rounds near-ties the other way": (int8, lambda x: int8(x, lambda q: (q * (1 + 1e-4)).round()), {"shape": (8, 4096)}),
    "fp8 by way of float16": (fp8, lambda x: fp8(x.half()), {"shape": (8, 4096)}),
    "wide integers that are named as quantised": (lambda x: (100 * x).round().int(), lambda x: (100.01 * x).round().int(), {"comparators": {"output": "quantised"}}),
    "a gradient that is truly zero": (lambda x: 1 + 0 * x.sum(-1), zero_gradient, {"aspect": "backward"}),
    "a sum in any order": (lambda x: x.sum(-1), shuffled_sum, {"shape": (1, 4096)}),
    "a sum in any order, on both sides": (shuffled_sum, shuffled_sum, {"shape": (1, 512)}),
    "dropout with other draws": (torch_dropout, dropout, {}),
    "dropout with other draws, of one element": (torch_dropout, dropout, {"shape": (1, 1), "dtype": "bfloat16"}),
    "dropout with other draws, backward": (torch_dropout, dropout, {"aspect": "backward", "shape": (3, 17)}),
    "noise with other draws": (lambda x: x + torch.randn_like(x), lambda x: x - torch.randn(x.shape).to(x), {"shape": (2, 5)}),
}  # fmt: skip


@either_reference
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_difference_is_no_alarm(name, with_oracle):
    old, new, case = HARMLESS[name]
    for seed in range(3):
        result = judged(old, new, with_oracle, seed=seed, **case)
        assert (result.status in ("same", "changed"), result.new.state) == (True, "right"), result.summary


@pytest.mark.parametrize("name", REWRITES)
@pytest.mark.slow
def test_a_correct_rewrite_raises_no_alarm(name):
    assert [finding.id for with_oracle in (True, False) for finding in alarms(name, 0, with_oracle)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [("layer norm by torch", 4), ("layer norm by torch", 10), ("gelu by a sigmoid", 14)],
    ids=["an offset whose square overflows", "two close values far from zero", "a saturated reference"],
)
def test_nor_does_it_on_a_rare_draw(name, seed):
    assert [finding.id for with_oracle in (True, False) for finding in alarms(name, seed, with_oracle)] == []


def test_where_plain_torch_is_inaccurate_the_other_release_decides():
    """torch keeps softmax's result in bfloat16, and a peak that rounds to 1 ruins its gradient."""
    careful = in_float32(softmax)

    def status_of(old, new):
        op = Op("op", st.nothing(), softmax)
        case = Case(
            "op", {"x": Floats((4, 32))}, InputClass(values="peaked rows"), "bfloat16", 0, magnitude=8
        )
        return run_trial(Suites((), {"op": op}, ()), Functions(op, [old, new]), case).status(
            values_of("backward")
        )

    assert [status_of(*pair) for pair in ((careful, softmax), (softmax, careful), (softmax, softmax))] == ["regressed", "fixed", "same"]  # fmt: skip


def softmax_from(x, start):
    e = (x - x.amax(-1, keepdim=True).clamp(min=start).detach()).exp()
    return e / e.sum(-1, keepdim=True)


@either_reference
@pytest.mark.parametrize(
    ("old", "new", "input_class"),
    [
        (lambda x: 2 * x, lambda x: 2 * x.float().clamp(-1e9, 1e9).to(x.dtype), "any larger scale"),
        (lambda x: 2 * x, lambda x: 2 * x.float().clamp(-1e30, 1e30).to(x.dtype), "any larger scale"),
        (lambda x: 2 * x, lambda x: 2 * x * (x.float().abs() > 1e-20), "any smaller scale"),
        (lambda x: 2 * x, lambda x: 2 * x.clamp(-2000, 2000) if x.dtype == torch.float16 else 2 * x, "float16, any larger scale"),
        (softmax, lambda x: softmax_from(x.float(), -1e9).to(x.dtype), "any common offset"),
        (lambda x: 2 * x, lambda x: 2 * x * (x.abs() >= torch.finfo(x.dtype).tiny), "float16, values that underflow"),
    ],
)  # fmt: skip
def test_a_fault_that_begins_at_another_magnitude_is_drawn(old, new, input_class, with_oracle):
    op = Op("op", alike(["x"], shapes(), grad=False), old if with_oracle else None)
    assert input_class in {f.input_class for f in findings(op, old, new) if f.status == "regressed"}


def test_every_seed_takes_bfloat16_out_of_float16_s_range_at_both_ends():
    for seed in range(20):
        assert min(magnitudes.draw("any smaller scale", "bfloat16", seed)) < -30
        assert max(magnitudes.draw("any larger scale", "bfloat16", seed)) > 20


@either_reference
def test_a_backward_pass_that_loses_tiny_gradients_is_drawn(with_oracle):
    def through_float16(x):
        y = 2 * x
        if y.requires_grad and y.dtype == torch.bfloat16:
            y.register_hook(lambda gradient: gradient.half().bfloat16())
        return y

    op = Op("op", alike(["x"], shapes()), (lambda x: 2 * x) if with_oracle else None, dtypes=["bfloat16"])
    found = findings(op, lambda x: 2 * x, through_float16, cases=1)
    assert [(f.aspect, f.input_class) for f in found if f.status == "regressed"] == [("backward", "tiny upstream gradients")]  # fmt: skip


def test_the_smallest_case_shows_the_fault_plainly():
    """The error grows with the width, and is barely past the tolerance in the narrowest rows."""
    op = Op("op", alike(["x"], shapes(), grad=False), lambda x: 2 * x, dtypes=["float32"])
    found = findings(op, op.oracle, lambda x: 2 * x * (1 + 1e-5 * x.shape[-1] ** 2))
    (ordinary,) = (finding for finding in found if finding.input_class == "ordinary")
    assert ordinary.new.error > 0.01
    assert float(ordinary.summary.split()[2]) >= float(f"{ordinary.new.error:.2g}")


def test_an_unknown_comparator_is_refused():
    with pytest.raises(ValueError, match="must map outputs to one of"):
        Op("op", st.nothing(), comparators={"output": "close"})


@pytest.mark.parametrize(("drift", "expected"), [(0, Status.CHANGED), (0.01, Status.REGRESSED)])
def test_a_state_that_comes_back_to_zero_keeps_its_earlier_roundings(drift, expected):
    def walk(start, steps, rounds_each_step=True, drift=0):
        states = [start.float() if not rounds_each_step and start.itemsize < 4 else start]
        for step in steps:
            states.append(states[-1] + step + drift)
        return [state.to(start.dtype) for state in states[1:]]

    def oracle(start, steps):
        return walk(start, steps, rounds_each_step=False)

    args = {"start": Floats((64,), std=0.001, grad=False), "steps": [0.3, 0.3, -0.3, -0.3]}
    op = Op("walk", st.just(args), oracle, program="steps")
    releases = Functions(op, [oracle, lambda start, steps: walk(start, steps, drift=drift)])
    case = Case("walk", args, InputClass(dtype="float16"), "float16", 0)
    assert run_trial(Suites((), {"walk": op}, ()), releases, case).status(values_of("forward")) is expected
