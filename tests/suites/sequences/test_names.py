"""Suites and `--op` arguments that are older than the sequence ops keep their meaning."""

import pytest

from harness.common.errors import UsageError
from harness.suite.loading import load_suites

OWN = """
    from harness import Binding, Op
    from harness.strategies import alike, shapes

    attention = Op("attention", alike(["scores"], shapes()), lambda scores: scores.softmax(-1))
    binding = Binding("toy")
    binding.op("attention")(lambda scores: scores.softmax(-1))
"""


def chosen(suites, package, pattern):
    return [op.name for op in suites.select([package], [pattern])]


def test_block_sparse_attention_keeps_its_name():
    suites = load_suites()
    assert chosen(suites, "blksprs", "*attention") == ["flash_attention"]
    assert chosen(suites, "fla-core", "attention") == chosen(suites, "fla-core", "sequences.attention")
    with pytest.raises(UsageError, match="No op of blksprs matches"):
        chosen(suites, "blksprs", "attention")


def test_a_project_s_own_attention_stays_its_own(write, tmp_path):
    suites = load_suites([write(tmp_path, {"suite.py": OWN}) / "suite.py"])
    (op,) = suites.select(["toy"], ["attention"])
    assert (op.name, op.oracle.__name__, op.classes) == ("attention", "<lambda>", {})
