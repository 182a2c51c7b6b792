"""`softmax` meant the block-sparse op before there was a dense one, and still does wherever it did."""

import pytest

from harness.suite.loading import load_suites

EARLIER_SUITE = """
from harness import Binding

binding = Binding("mykernels")


@binding.op("softmax")
def softmax(x, layout, block):
    return x
"""


@pytest.mark.parametrize(
    ("package", "family"),
    [
        ("blksprs", "blocksparse"),
        ("impl", "blocksparse"),
        ("mykernels", "blocksparse"),
        ("liger-kernel", "activations"),
        ("fla-core", "activations"),
        ("torch", "activations"),
    ],
)
def test_which_op_softmax_is(write, tmp_path, package, family):
    suites = load_suites([write(tmp_path, {"suite.py": EARLIER_SUITE}) / "suite.py"])
    (op,) = suites.select([package], ["softmax"])
    assert op is suites.ops[suites.aliases[f"{family}.softmax"]]
    assert suites.labels([package])[op.name] == "softmax"


def test_a_user_s_own_op_still_replaces_a_built_in_one_of_its_name(write, tmp_path):
    own = """
    from hypothesis import strategies as st
    from harness import Binding, Op

    swiglu = Op("swiglu", st.just({}))
    binding = Binding("mykernels")
    binding.op("swiglu")(lambda: 1)
    """
    suites = load_suites([write(tmp_path, {"suite.py": own}) / "suite.py"])
    (op,) = suites.select(["mykernels"], ["swiglu"])
    assert op.oracle is None
