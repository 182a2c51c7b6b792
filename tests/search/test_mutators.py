"""The mutators and the search that drives them, on plain functions."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from benchmarks.rewrites.in_process import Functions
from harness import Floats, Op
from harness.cases.case import Case, Validity
from harness.cases.input_class import InputClass
from harness.cases.option_values import Setting
from harness.common.errors import UsageError
from harness.search import op_search
from harness.search.change_hints import ChangeHints
from harness.search.mutators import cards, mixtures, thresholds
from harness.search.mutators.base import Hints
from harness.search.op_result import summarise
from harness.search.op_search import OpSearch
from harness.search.runner import Runner
from harness.search.seeds.drawn import DrawnSeeds
from harness.suite.loading import Suites, load_suites
from harness.trial.prepare import UNLIMITED, applies

ROWS = st.builds(lambda rows: {"x": Floats((rows, 12))}, st.integers(2, 5))


def runner_of(op, old=None, new=None, **options):
    seeds = DrawnSeeds(Suites((), {op.name: op}, ()), op, seed=0, cases=2)
    return Runner(seeds, Functions(op, [old or op.oracle, new or op.oracle]), **options)


def hints_of(runner):
    return Hints(runner.seeds, runner.corpus, runner, ChangeHints())


def findings_of(runner):
    search = OpSearch(runner)
    for _ in search.steps():
        pass
    return summarise(search).findings


def test_the_manual_s_mutator_needs_only_its_place_in_the_list(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    module = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], module)
    monkeypatch.setattr(op_search, "FIRST_PASS", (*op_search.FIRST_PASS, module["EMPTY"]))
    runner = runner_of(Op("double", ROWS, lambda x: x * 2), new=lambda x: x * 2 + 0 * x.amax(0))
    assert "numerics.double.forward.an-empty-tensor" in {
        f.id for f in findings_of(runner) if f.status == "regressed"
    }


def test_a_suite_s_op_gets_the_sizes_that_a_recorded_one_does():
    runner = runner_of(Op("double", ROWS, lambda x: x * 2), new=lambda x: x * (2 if x.shape[1] <= 12 else 3))
    assert {f.input_class for f in findings_of(runner) if f.status == "regressed"} == {"other sizes"}


def test_draws_that_both_releases_refuse_do_not_use_up_a_class():
    def refusing(factor):
        def double(x):
            if len(x) < 5:
                raise ValueError("too few rows")
            return x * (factor if x.dtype == torch.float16 else 2)

        return double

    runner = runner_of(Op("double", ROWS, lambda x: x * 2), refusing(2), refusing(3))
    assert "float16" in {f.input_class for f in findings_of(runner) if f.status == "regressed"}


@pytest.mark.parametrize("finds_old_bugs", [False, True])
def test_releases_that_agree_get_a_reference_only_to_find_old_bugs(finds_old_bugs):
    calls = []
    op = Op("double", ROWS, lambda x: calls.append(x) or x * 2)
    runner = runner_of(op, lambda x: x * 3, lambda x: x * 3, finds_old_bugs=finds_old_bugs)
    trial = runner.run(runner.seeds.case(InputClass(), {"x": Floats((3, 12))}), thresholds.COST_OF_RESIZING)
    assert bool(calls) is finds_old_bugs
    assert {each.status for each in trial.results.values()} == {"pre-existing" if finds_old_bugs else "same"}


def test_a_mixture_drops_only_the_factor_that_does_not_apply():
    """`jsd` takes log-probabilities, which no value class may alter."""
    suites = load_suites()
    (op,) = suites.select(["impl"], ["jsd"])
    mixed = list(mixtures.mixtures(DrawnSeeds(suites, op, seed=0, cases=2), batch=0))
    assert all(applies(op, case) for case in mixed)
    assert sum(len(case.input_class.factors) > 1 for case in mixed) >= 4


def test_the_classes_that_an_op_names_are_tried_on_other_cards():
    classes = {"wide": st.just({"width": 128}), "empty": st.just({"width": 0})}
    op = Op("double", st.just({"width": 4}), classes=classes, on_other_cards=["wide"])
    seeds = cards.OTHER_CARDS.seeds(InputClass(card="sm_75"), hints_of(runner_of(op)))
    assert {case.args["width"] for case in seeds} == {4, 128}


@pytest.mark.parametrize(
    ("input_class", "name"),
    [
        (InputClass(gradient_fill=1.0, form="fused"), "gradient filled with 1.0, fused"),
        (InputClass("wide", card="sm_75"), "wide, on sm_75"),
        (InputClass(values="values near", number=-100.0), "values near minus 100.0"),
        (InputClass(dtype="float16", option=Setting("split", "dim", 1)), "float16, option split(dim=1)"),
    ],
)
def test_an_input_class_has_the_name_that_finding_ids_are_made_of(input_class, name):
    assert input_class.name == name
    assert InputClass.from_factors(input_class.factors) == input_class


def test_a_variation_that_the_oracle_refuses_is_no_mistake_in_the_suite():
    def oracle(x):
        assert x.shape[0] == x.shape[1]
        return x + x

    op = Op("double", st.just({"x": Floats((4, 4))}), oracle)
    runner = runner_of(op, lambda x: x + x, lambda x: x * 3)
    drawn = Case("double", {"x": Floats((4, 8))}, InputClass(), "float32", 0)
    assert runner.run(dataclasses.replace(drawn, validity=Validity.UNLIKELY, seed=1), UNLIMITED).results == {}
    with pytest.raises(UsageError, match="A mistake in a suite"):
        runner.run(drawn, UNLIMITED)
