"""Faults that only show with an option which a suite's binding never sets."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("binding options")]

OLD = """
import functools
import torch

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        return function(*args, **options)
    return wrapper

def axis(x, dim=-1):
    return x.cumsum(dim)

def flag(x, negate=False):
    y = x.cumsum(-1)
    if negate:
        y = -y
    return y

@logged
def decorated(x, *, scale=1.0):
    return (lambda: scale * x.cumsum(-1))()

def mode(x, rounding="none"):
    if rounding == "floor":
        return x.floor()
    return x.cumsum(-1)

def unchecked(x, reduce="sum"):
    if reduce != "sum":
        raise ValueError(reduce)
    return x.cumsum(-1)

def strided(x, packed=False):
    if packed:
        return x.contiguous().cumsum(-1)
    return x.cumsum(-1)

def extended(x, kind="sum"):
    if kind not in ("sum",):
        raise ValueError(kind)
    return x.cummax(-1)[0] if kind == "max" else x.cumsum(-1)

def reworded(x, shift=0.0, twice=False):
    return (x.cumsum(-1) + shift) * (1 + twice)

def mended(x, squared=False):
    y = x.cumsum(-1) + (0 if x.is_contiguous() else 1)
    return mended(x.mT.contiguous().mT).square() if squared else y

def coarser(x, verbose=False):
    return x.cumsum(-1) + 0 * verbose
"""
EDITS = {
    "cumsum(dim)": "cumsum(-1)",
    "y = -y": "y = -y.abs()",
    "scale * x.cumsum(-1)": "x.cumsum(-1) * scale**2",
    "x.contiguous().cumsum": "(x if x.stride(-1) < 2 else -x).cumsum",
    "x.floor()": "x.trunc()",
    'if reduce != "sum"': "if reduce is None",
    '("sum",)': '("sum", "max")',
    "(x.cumsum(-1) + shift) * (1 + twice)": "(twice + 1) * (shift + x.cumsum(-1))",
    " + (0 if x.is_contiguous() else 1)": "",
    "+ 0 * verbose": "* (1 + 2**-13) + 0 * verbose",
}
FAULTS = {
    "axis": "option axis(dim=-2)",
    "flag": "option flag(negate=True)",
    "decorated": "option decorated(scale=0.5)",
    "mode": "option mode(rounding='floor')",
    "unchecked": "an invalid option, option unchecked(reduce='no such mode')",
}
HARMLESS = ["extended", "reworded", "mended", "coarser"]
SUITE = """
from harness import Binding, Op, lookup
from harness.strategies import alike, shapes

binding = Binding("toy")
""" + "".join(
    f"""
{op} = Op("{op}", alike(["x"], shapes()), lambda x: x.cumsum(-1), dtypes=["float32"], tf32={op == "coarser"})
binding.op("{op}")(lambda x: lookup("toy.{op}")(x))
"""
    for op in [*FAULTS, *HARMLESS, "strided"]
)


@pytest.fixture(scope="module")
def project(write, tmp_path_factory):
    new = OLD
    for before, after in EDITS.items():
        assert new.count(before) == 1
        new = new.replace(before, after)
    files = {"old/toy/__init__.py": OLD, "new/toy/__init__.py": new, "suite.py": SUITE}
    return write(tmp_path_factory.mktemp("binding options"), files)


@pytest.fixture(scope="module")
def compared(cli, project):
    flags = ["--suite=suite.py", "--only=numerics", "--cases=1", "--device=cpu", "--no-causes"]
    return cli("compare", "old", "new", *flags, cwd=project)


@pytest.mark.parametrize("op", FAULTS)
def test_the_fault_is_found_and_its_option_named(compared, op):
    assert compared.classes(op=op, status="regressed") == {FAULTS[op]}


@pytest.mark.parametrize("op", HARMLESS)
def test_a_new_mode_a_rewording_a_fix_and_an_allowed_error_pass(compared, op):
    assert not compared.found(op=op, status="regressed")


def test_the_options_of_the_rewording_were_tried(compared):
    assert {each["status"] for each in compared.found(op="reworded", input_class="other options")} == {"same"}


def test_the_fix_is_still_reported(compared):
    assert compared.found(op="mended", status="fixed")


@pytest.mark.parametrize("op", ["flag", "unchecked"])
def test_the_reproducer_passes_the_option(compared, project, op):
    finding = compared.found(op=op, aspect="forward", status="regressed")[0]
    old, new = (compared.reproduce(finding, project / side) for side in ("old", "new"))
    assert old.returncode == 0
    assert b"AssertionError" in new.stderr


def test_one_target_cannot_replay_what_the_oracle_does_not_know(cli, compared, project):
    finding = compared.found(op="flag", status="regressed")[0]
    replayed = cli(
        "replay", finding["id"], "--report", compared.folder, "--suite=suite.py", "new", cwd=project
    )
    assert replayed.status == 2
    assert "needs two targets" in replayed.err


def test_a_branch_that_only_an_option_takes_gets_other_strides_too(compared):
    found = compared.classes(op="strided", status="regressed")
    assert any("transposed" in each and "packed=True" in each for each in found), found
