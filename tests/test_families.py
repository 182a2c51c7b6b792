"""Two built-in families may each have an op of one name. The older family keeps the bare name."""

import pytest

from harness.common.errors import UsageError
from harness.suite import loading

FAMILY = """
from hypothesis import strategies as st
from harness import Binding, Op

softmax = Op("softmax", st.just({{}}))
{bindings}
"""


def bound(package, op):
    return f'{package} = Binding("{package}")\n{package}.op("{op}")(lambda: 1)\n'


@pytest.fixture
def suites(write, tmp_path, monkeypatch):
    files = {
        "__init__.py": 'FAMILIES = ["sparse", "dense"]',
        "sparse/ops.py": FAMILY.format(bindings=bound("older", "softmax") + bound("both", "sparse.softmax")),
        "dense/ops.py": FAMILY.format(
            bindings=bound("newer", "dense.softmax") + bound("both", "dense.softmax")
        ),
    }
    monkeypatch.setattr(loading, "BUILT_IN", write(tmp_path, files))
    return loading.load_suites()


def test_a_package_with_one_op_of_a_name_calls_it_by_that_name(suites):
    assert suites.labels(["older"]) == {"softmax": "softmax"}
    assert suites.labels(["newer"]) == {"dense.softmax": "softmax"}
    assert suites.labels(["both"]) == {"softmax": "softmax", "dense.softmax": "dense.softmax"}


@pytest.mark.parametrize(
    ("package", "pattern", "chosen"),
    [
        ("newer", "softmax", ["dense.softmax"]),
        ("both", "softmax", ["softmax"]),
        ("both", "sparse.softmax", ["softmax"]),
        ("both", "*.softmax", ["dense.softmax", "softmax"]),
    ],
)
def test_ops_are_chosen_by_either_name(suites, package, pattern, chosen):
    assert [op.name for op in suites.select([package], [pattern])] == chosen


def test_another_family_s_op_is_not_chosen(suites):
    with pytest.raises(UsageError, match="No op of older matches"):
        suites.select(["older"], ["dense.softmax"])


@pytest.mark.parametrize("name", ["attention", "cross_entropy", "rope", "swiglu"])
def test_a_user_s_op_does_not_get_the_bindings_of_a_later_family(name, write, tmp_path):
    own = FAMILY.replace('"softmax"', f'"{name}"').format(bindings=bound("mine", name))
    suites = loading.load_suites([write(tmp_path, {"own.py": own}) / "own.py"])
    (mine,) = suites.select(["mine"], [name])
    (built_in,) = suites.select(["fla-core"], [name])
    assert mine.oracle is None
    assert built_in.oracle is not None
    assert suites.labels(["fla-core"])[built_in.name] == name
