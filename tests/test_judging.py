import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Data, Floats, Ints, Op
from harness.cases.case import Case, InputClass
from harness.cases.layouts import GRADIENT_LAYOUTS
from harness.cases.tensors import input_values
from harness.checks.numerics.judge import Judgement, judge_outputs, within_jitter
from harness.checks.numerics.reference import reference
from harness.checks.numerics.status import most_telling, status, summary
from harness.explain.bisection import first_bad
from harness.explain.minimise import minimise
from harness.worker.outcome import Pass

repeatably = settings(derandomize=True, database=None, deadline=None)
RIGHT, WRONG = Judgement("right", excess=0.1), Judgement("wrong", excess=50)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        *[
            (RIGHT, state, "regressed")
            for state in (WRONG, "raised", "refused", "crashed", "hung", "unsupported")
        ],
        *[(state, RIGHT, "fixed") for state in (WRONG, "raised", "crashed")],
        ("refused", WRONG, "regressed"),
        ("unsupported", WRONG, "regressed"),
        (WRONG, "refused", "changed"),
        (WRONG, WRONG, "pre-existing"),
        (RIGHT, RIGHT, "changed"),
        ("refused", "refused", "not-checked"),
        (RIGHT, "gap", "not-checked"),
        (Judgement("right", excess=0.9), Judgement("wrong", excess=1.1), "changed"),
        (Judgement("wrong", excess=1.1), Judgement("right", excess=0.9), "changed"),
    ],
)
def test_the_status_table(old, new, expected):
    assert (
        status(*(Judgement(side) if isinstance(side, str) else side for side in (old, new)), False)
        == expected
    )


def test_a_newly_wrong_output_does_not_hide_behind_an_old_one():
    assert status(*most_telling([[WRONG, RIGHT], [WRONG, WRONG]]), False) == "regressed"


def verdict(oracle, kernel, shape, seed=0, values="", **contract):
    case = Case("op", {"x": Floats(shape, grad=False)}, InputClass(values=values), "float32", seed)
    inputs = input_values(case)
    expected = reference(Op("op", st.nothing(), oracle, **contract), case, inputs).expected["forward"]
    return judge_outputs(Pass("returned", tensors={"output": kernel(inputs["x"])}), expected)[0].state


def layer_norm(x):
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def two_pass(x):
    centred = x - x.sum(-1, keepdim=True) / x.shape[-1]
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def one_pass(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / (x.square().mean(-1, keepdim=True) - mean**2 + 1e-5).sqrt()


@settings(repeatably, max_examples=500)
@given(st.integers(1, 4), st.integers(1, 300), st.integers(0, 2**31))
def test_a_correct_kernel_passes_however_ill_conditioned_the_case(rows, width, seed):
    assert verdict(layer_norm, two_pass, (rows, width), seed, "a large common offset") == "right"


def test_cancellation_a_wrong_constant_and_a_rounded_copy_fail():
    assert verdict(layer_norm, one_pass, (4, 64), values="a large common offset") == "wrong"
    assert verdict(layer_norm, lambda x: layer_norm(x) * 1.0001, (4, 64)) == "wrong"
    assert verdict(torch.clone, lambda x: x.nextafter(2 * x), (4, 64), exact=["forward"]) == "wrong"


@pytest.mark.parametrize("name", GRADIENT_LAYOUTS)
def test_a_layout_keeps_the_values_and_changes_the_memory(name):
    values = torch.ones(2, 3, 4, 5) if name == "expanded" else torch.randn(2, 3, 4, 5)
    moved = GRADIENT_LAYOUTS[name](values, torch.nan)
    assert torch.equal(moved, values)
    assert not moved.is_contiguous() or moved.storage_offset()


shapes = st.lists(st.integers(0, 5), max_size=3)
tensors = (
    st.builds(Floats, shapes, grad=st.booleans())
    | st.builds(Ints, shapes, st.just([1, 5]))
    | st.just(Data([[1]]))
)
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | tensors,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=8,
)


@repeatably
@given(plain)
def test_a_case_survives_strict_json(value):
    case = Case("op", {"x": value}, InputClass(gradient="sliced"), "float16", 3)
    assert Case.from_json(json.loads(json.dumps(case.to_json(), allow_nan=False))) == case


@repeatably
@given(st.sets(st.integers(0, 99), min_size=1, max_size=4))
def test_minimising_finds_exactly_what_is_needed(needed):
    assert set(minimise(range(100), lambda kept: needed <= set(kept))) == needed


@repeatably
@given(st.integers(0, 63), st.sets(st.integers(0, 62), max_size=5))
def test_bisection_is_logarithmic_and_steps_around_broken_releases(first, broken):
    tried = []
    found = first_bad(64, lambda step: tried.append(step) or (None if step in broken else step >= first))
    assert first in found
    assert set(found[:-1]) <= broken
    assert len(tried) <= 6 + len(broken)


@pytest.mark.parametrize(
    ("second", "again", "jitter"),
    [(1.02, 1.01, True), (1.02, 1.0, False), (1e30, 1.01, False), (float("nan"), 1.01, False)],
)
def test_jitter_at_the_edge_of_a_tolerance_is_not_put_down_to_poison(second, again, jitter):
    runs = (Pass("returned", tensors={"x": torch.tensor([value])}) for value in (1.0, second, again))
    assert within_jitter(*runs) == jitter


def test_a_memory_fault_that_is_gone_does_not_call_the_values_right():
    stray, clean = Judgement("wrong", "writes out of bounds"), Judgement("right", "clean")
    assert summary("fixed", stray, clean) == "clean (before: writes out of bounds)"
    assert summary("fixed", Judgement("wrong", "NaN"), RIGHT) == "right (before: NaN)"
