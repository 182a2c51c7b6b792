"""What a suite can say of a package that is slow to import, or that picks its tiles by the card."""

import pytest
from hypothesis import strategies as st

from harness import Floats, Op
from harness.cases.input_class import InputClass
from harness.search import affordable
from tests.support.cases import make_case

SUITE = """
    from harness import Binding, Op, lookup
    from harness.strategies import alike, shapes

    double = Op("double", alike(["x"], shapes(), grad=False), lambda x: 2 * x, dtypes=["float32"])
    binding = Binding("toy", imports=["toy.ops"])
    binding.op("double")(lambda x: lookup("toy.ops.double")(x))
"""
OPS = """
    import sys

    assert sys.getprofile() is None, "it was imported inside a case"

    def double(x):
        return x + x
"""


@pytest.mark.slow
def test_a_slow_module_is_imported_before_the_first_case(cli, write, tmp_path):
    write(tmp_path, {"new/toy/__init__.py": "", "new/toy/ops.py": OPS, "suite.py": SUITE})
    done = cli("check", "new", "--suite", "suite.py", "--only", "numerics", "--cases", 1, cwd=tmp_path)
    assert (done.status, "ordinary" in done.classes(status="same")) == (0, True)


def test_only_its_own_classes_can_be_named():
    with pytest.raises(ValueError, match="on_other_cards"):
        Op("double", st.just({}), on_other_cards=["wide"])


@pytest.mark.parametrize(("length", "suits"), [(10, True), (1000, False)])
def test_an_oracle_that_loops_over_a_size_is_spared_a_long_one(monkeypatch, length, suits):
    monkeypatch.setattr(affordable, "_MOST_ORACLE_OPERATORS", 100)
    op = Op("total", st.just({}), lambda x: sum(x.unbind()))
    case = make_case(op, InputClass(), {"x": Floats((length,))}, seed=0)
    assert affordable.suits_the_oracle(op, case) is suits
