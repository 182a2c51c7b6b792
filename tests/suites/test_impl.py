"""Every op of impl against its oracle, on cases that Hypothesis draws: the torch path and the kernels."""

import functools

import pytest

from harness.comparison.plan import make_plan
from harness.comparison.run import compare
from harness.project.request import PinnedTarget, Request
from harness.suite.loading import load_suites

pytestmark = pytest.mark.slow

OPS = [op.name for op in load_suites().select(["impl"], [])]
SHARDS = 4


@functools.cache
def checked(shard):
    return compare(make_plan(Request([PinnedTarget("impl")], cases=1, shard=(shard, SHARDS), jobs=1))).report


@pytest.mark.parametrize(
    ("op", "shard"),
    [
        pytest.param(op, 1 + n % SHARDS, id=op, marks=pytest.mark.xdist_group(f"impl {n % SHARDS}"))
        for n, op in enumerate(OPS)
    ],
)
def test_op(op, shard):
    findings = [finding for finding in checked(shard).findings if finding.op == op]
    assert [
        f"{f.id}: {f.summary}: {f.case_text}" for f in findings if f.status != "same" and not f.expected_gap
    ] == []
    assert any(finding.cases for finding in findings if finding.input_class == "ordinary")
