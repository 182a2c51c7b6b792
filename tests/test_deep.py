"""The stacking behind `--deep`, with a limit that a CPU can pass."""

from pathlib import Path

import pytest

import impl
from harness.cases import modes
from harness.cases.case import InputClass
from harness.cases.tensors import input_values
from harness.checks.numerics.classes import make_case
from harness.checks.numerics.deep import of_one_copy, worst_copy
from harness.checks.numerics.judge import judge_outputs
from harness.checks.numerics.observations import Side
from harness.checks.numerics.reference import from_oracle
from harness.checks.numerics.sources import Oracle
from harness.checks.numerics.status import worst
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
    inputs = input_values(case)
    reference = of_one_copy(from_oracle(op, case, inputs, Oracle(op, suites)))
    outcome = worst_copy(deep.run_deep(session, case, inputs, reference.upstream), reference)
    assert LIMIT < max(sizes) < 2 * LIMIT
    for aspect in ("forward", "backward")[: 1 + bool(reference.upstream)]:
        assert worst(judge_outputs(Side(outcome, reference), aspect)).state == "right"
