import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Data, Floats, Ints
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.cases.layouts import GRADIENT_LAYOUTS
from harness.explain.bisection import first_bad
from harness.explain.minimise import minimise

repeatably = settings(derandomize=True, database=None, deadline=None)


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
