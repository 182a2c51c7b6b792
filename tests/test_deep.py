"""The stacking behind `--deep`, with a limit that a CPU can pass."""

from pathlib import Path

import pytest

import impl
from harness.cases import modes
from harness.cases.case import InputClass
from harness.cases.tensors import input_values
from harness.checks.numerics.judge import judge_outputs, worst
from harness.checks.numerics.plan import make_case
from harness.checks.numerics.reference import reference
from harness.checks.numerics.trial import _take_worst_copies
from harness.suite.loading import load_suites
from harness.worker import deep
from harness.worker.session import Session

LIMIT = 100_000


@pytest.mark.parametrize("name", ["scatter", "broadcast_add", "repeat", "layer_norm"])
def test_the_largest_tensor_just_passes_the_limit_and_is_judged(name, monkeypatch):
    suites, sizes = load_suites(), []
    session = Session(suites, suites.package("impl"), Path(impl.__file__).parents[1], "impl", "cpu", "")
    op, mapped = suites.ops[name], deep.tree_map_only
    monkeypatch.setattr(deep, "ELEMENTS", LIMIT)
    monkeypatch.setattr(
        deep,
        "tree_map_only",
        lambda kind, f, tree: mapped(kind, lambda t: sizes.append(t.numel()) or f(t), tree),
    )
    case = make_case(op, InputClass(mode=modes.DEEP), op.deep.args, 0)
    truth = reference(op, case, inputs := input_values(case))
    outcome = deep.run_deep(session, case, inputs, truth.upstream)
    _take_worst_copies([outcome], truth, op.deep.stacked)
    assert LIMIT < max(sizes) < 2 * LIMIT
    for aspect in ("forward", "backward")[: 1 + bool(truth.upstream)]:
        assert worst(judge_outputs(outcome.of(aspect), truth.expected[aspect])).state == "right"
