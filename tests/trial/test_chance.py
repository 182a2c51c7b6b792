"""Results that vary by themselves, as a race on a GPU makes them. Each release has its own luck."""

import pytest

pytestmark = pytest.mark.slow

PACKAGE = """
import random
LUCK = random.Random({seed})

def double(x):
    return x * (3 if LUCK.random() < {rate} else 2)
"""
SUITE = """
from hypothesis import strategies as st
from harness import Binding, Floats, Op, lookup

cases = st.integers(9, 40).map(lambda width: dict(x=Floats((4, width))))
double = Op("double", cases, lambda x: 2 * x, dtypes=["float32"])
binding = Binding("toy")
binding.op("double")(lambda x: lookup("toy.double")(x))
"""


@pytest.fixture
def compare(cli, write, tmp_path):
    def run(old, new):
        files = {"old/toy/__init__.py": old, "new/toy/__init__.py": new, "suite.py": SUITE}
        flags = ["--suite", "suite.py", "--only", "numerics", "--no-causes", "--cases", 1]
        return cli("compare", "old", "new", *flags, cwd=write(tmp_path, files))

    return run


@pytest.fixture
def statuses(compare):
    def run(old_rate, new_rate):
        done = compare(PACKAGE.format(seed=1, rate=old_rate), PACKAGE.format(seed=2, rate=new_rate))
        assert done.found(kind="memory") == []
        return {finding["status"] for finding in done.found()} & {"regressed", "fixed", "pre-existing"}

    return run


@pytest.mark.parametrize("rate", [pytest.param(0.05, marks=pytest.mark.extended), 0.3])
def test_a_race_that_both_releases_have_is_an_old_bug(statuses, rate):
    assert statuses(rate, rate) == {"pre-existing"}


@pytest.mark.extended
@pytest.mark.parametrize(("old_rate", "new_rate", "status"), [(0, 0.3, "regressed"), (0.3, 0, "fixed")])
def test_a_race_in_one_release_is_a_difference(statuses, old_rate, new_rate, status):
    assert statuses(old_rate, new_rate) == {status}


def test_an_old_race_does_not_hide_a_result_that_is_now_always_wrong(statuses):
    assert "regressed" in statuses(0.1, 1)


def test_spoilt_runs_are_not_blamed_on_the_other_rows(compare, tmp_path):
    spoilt = f"""
        import itertools, pathlib
        RUNS = itertools.count()

        def double(x):
            if len(x) > 8 and x[:8].std() < 3 and x[8:].std() > 30 and next(RUNS) < 2:
                pathlib.Path({str(tmp_path / "spoilt")!r}).touch()
                return x * 3
            return x * 2
    """
    done = compare(RIGHT, spoilt)
    assert (tmp_path / "spoilt").exists()
    assert done.found(input_class="other rows in the batch", status="regressed") == []


ONCE = """
import pathlib
MARK = pathlib.Path({mark!r})

def double(x):
    if MARK.exists():
        return x * 2
    MARK.touch()
    return x * 3
"""
FIRST_CALL = """
TUNED = set()

def double(x):
    is_first = x.shape not in TUNED
    TUNED.add(x.shape)
    return x * (3 if is_first else 2)
"""
RIGHT = "def double(x):\n    return x * 2\n"


@pytest.mark.parametrize("side", [pytest.param("old", marks=pytest.mark.extended), "new"])
def test_a_race_that_shows_once_is_neither_a_regression_nor_a_fix(compare, tmp_path, side):
    once = ONCE.format(mark=str(tmp_path / "mark"))
    done = compare(once, RIGHT) if side == "old" else compare(RIGHT, once)
    assert (tmp_path / "mark").exists()
    assert done.found(status="regressed") + done.found(status="fixed") == []
    assert ("too seldom to tell" in done.words) == (side == "new")


def test_a_fault_in_each_first_call_is_a_regression(compare):
    assert compare(RIGHT, FIRST_CALL).found(id="numerics.double.forward.ordinary", status="regressed")
