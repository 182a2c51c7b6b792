"""Which operands a worker logs for the search."""

import runpy
import textwrap

import pytest
import torch

from harness.worker.comparison_log import ComparisonLog

SOURCE = """
SCALES = {"half": 0.5, "double": 2}
ROUNDINGS = ("up", "down")
LIMIT = sum(range(100))
effects = []

def noted(value):
    effects.append(value)
    return value

def scale(x, how="half", rounding="up", kind="plain"):
    assert rounding in ROUNDINGS, "no such rounding"
    match kind:
        case "negated":
            x = -x
    if noted(len(x)) > LIMIT:
        if x.shape[0] % 48 == 47:
            x = x.clamp(max=20.5)
    return x * SCALES[how]
"""


@pytest.fixture
def logged(tmp_path):
    (tmp_path / "toy.py").write_text(textwrap.dedent(SOURCE))
    module = runpy.run_path(str(tmp_path / "toy.py"))
    log = ComparisonLog(tmp_path, lambda file: file.startswith(str(tmp_path)))
    with log.active():
        module["scale"](torch.randn(50))
    return log.take(), module["effects"]


def test_named_modes_come_from_tables_and_constants(logged):
    assert [each.right for each in logged[0] if isinstance(each.right, str)] == [
        "up",
        "down",
        "negated",
        "half",
        "double",
    ]


def test_limits_are_logged_with_their_values_also_in_branches_not_taken(logged):
    operands = {(each.left, each.right) for each in logged[0]}
    assert {(None, 4950), (2, 47), (None, 20.5)} <= operands


def test_an_operand_with_an_effect_is_not_evaluated_again(logged):
    assert logged[1] == [50]
