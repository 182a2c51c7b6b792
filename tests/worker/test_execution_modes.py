"""Faults that only show under autocast or torch.compile."""

import pytest

pytestmark = pytest.mark.slow

SUITE = """
    from harness import Binding, Floats, Op, Workload, lookup
    from harness.strategies import alike, shapes

    square = Op("square", alike(["x"], shapes()), lambda x: x * x, dtypes=["float32"], exact=["forward"],
                workload=lambda: {"x": Floats((8,))}, workloads=[Workload("small", {})])
    binding = Binding("toy")
    binding.op("square")(lambda x: lookup("toy.square")(x))
"""
SOURCE = """
import torch

def square(x):
    if torch.is_autocast_enabled(x.device.type):
        return (x.half() * x.half()).float() * {0}
    if torch.compiler.is_compiling():
        return x * x * {0}
    return x * x
"""


def test_each_mode_finds_its_fault_and_only_when_asked(cli, write, tmp_path):
    files = {
        "old/toy/__init__.py": SOURCE.format(1),
        "new/toy/__init__.py": SOURCE.format(1.1),
        "suite.py": SUITE,
    }
    write(tmp_path, files)
    arguments = [
        "gate",
        tmp_path / "old",
        tmp_path / "new",
        "--suite",
        tmp_path / "suite.py",
        "--cases",
        1,
        "--no-causes",
        "--only",
        "numerics",
    ]
    modes = {"autocast": "autocast", "compile": "torch.compile"}
    assert cli(*arguments).status == 0
    done = cli(*arguments, "--modes", ",".join(modes))
    assert done.classes(status="regressed", aspect="forward") == set(modes.values())
    assert {f["old"]["state"] for f in done.found(status="regressed")} == {"right"}


SELF_COMPILING = """
import torch

def broken(graph, inputs):
    raise ArithmeticError("the compiled code was reached")

def plain(x):
    return x * x * (1.1 if torch.compiler.is_compiling() else 1)

square = {}
"""


@pytest.fixture
def gate_compiling(cli, write, tmp_path):
    def gate(square, *flags):
        new = SELF_COMPILING.format(square)
        write(
            tmp_path,
            {
                "old/toy/__init__.py": "square = lambda x: x * x",
                "new/toy/__init__.py": new,
                "suite.py": SUITE,
            },
        )
        return cli(
            "gate", "old", "new", "--suite", "suite.py", "--cases", 1, "--no-causes", *flags, cwd=tmp_path
        )

    return gate


@pytest.mark.parametrize(
    "square",
    ["torch.compile(plain, fullgraph=True)", "lambda x: torch.compile(plain, fullgraph=True)(x)"],
    ids=["at import", "in the call"],
)
def test_a_package_s_own_compile_is_no_regression_and_is_said_to_be_left_out(gate_compiling, square):
    done = gate_compiling(square, "--only", "numerics")
    assert done.status == 0
    assert "square were checked without the package's own torch.compile" in done.words


@pytest.mark.extended
def test_a_package_s_own_compile_is_timed_and_can_be_checked(gate_compiling):
    timed = gate_compiling("torch.compile(plain, backend=broken)", "--only", "performance")
    assert "ArithmeticError" in " ".join(f["summary"] for f in timed.found(status="regressed"))
    checked = gate_compiling("torch.compile(plain)", "--only", "numerics", "--modes", "compile")
    assert checked.classes(status="regressed", aspect="forward") == {"torch.compile"}


def test_an_unknown_mode_is_refused(cli):
    done = cli("check", "impl", "--device", "cpu", "--modes", "jit")
    assert (done.status, "is not one of autocast" in done.err) == (2, True)


def test_the_guards_of_earlier_cases_do_not_break_torch_compile(gate_compiling):
    done = gate_compiling("lambda x: (x * x)[...]", "--only", "numerics", "--modes", "compile")
    assert (done.status, {f["status"] for f in done.found(input_class="torch.compile")}) == (0, {"same"})
