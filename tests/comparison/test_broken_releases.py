"""Releases and suites that do not work, and machines that cannot run them."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.trial import execute
from harness.worker import memory_limit

pytestmark = pytest.mark.slow

SUITE = """
    from harness import Binding, Op, lookup
    from harness.strategies import alike, shapes

    double = Op("double", alike(["x"], shapes()), lambda x: 2 * x, dtypes=["float32"])
    binding = Binding("toy")

    @binding.op("double")
    def call(x):
        return lookup("toy.double")(x)
"""
GOOD = "def double(x):\n    return x + x\n"
RAISES = "def double(x):\n    return x.no_such_method()\n"


@pytest.fixture
def pair(write, tmp_path):
    def arguments(old, new, suite=SUITE):
        write(tmp_path, {"old/toy/__init__.py": old, "new/toy/__init__.py": new, "suite.py": suite})
        return [
            tmp_path / "old",
            tmp_path / "new",
            "--suite",
            tmp_path / "suite.py",
            "--only",
            "numerics",
            "--no-causes",
        ]

    return arguments


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        (GOOD, "input('Accept the licence? ')", 1, "does not import: toy/__init__.py:1: EOFError"),
        ("import os; os.abort()", GOOD, 0, "SIGABRT The new release was checked alone"),
        ("import absent", "import absent", 3, "neither release builds or imports"),
        (RAISES, RAISES, 3, "nothing could be checked"),
        (GOOD, "def double(x):\n    return (x + x).detach()", 1, "its result carries no gradient"),
        (GOOD, "def double(x):\n    print('x' * 10**6)\n    return x + x", 0, "no regression"),
    ],
    ids=[
        "prompts at import",
        "repairs a broken base",
        "neither imports",
        "both always raise",
        "loses autograd",
        "floods stdout",
    ],
)
def test_the_gate_s_answer(cli, pair, old, new, status, words):
    done = cli("gate", *pair(old, new))
    assert (done.status, words in done.words) == (status, True), done.out


def test_what_one_release_imports_does_not_help_the_other(cli, pair):
    needy = "import os, sys\n" + GOOD.replace(
        "    return", "    x.storage_offset() and os._exit(1)\n    sys.modules['torch._dynamo']\n    return"
    )
    done = cli("gate", *pair("import torch._dynamo\n" + GOOD, needy), "--cases", 1)
    states = {f["new"]["state"] for f in done.found(aspect="forward") if f["new"]}
    assert states == {"raised", "crashed"}  # After a restart too.


def test_a_hang_is_an_outcome(cli, pair, monkeypatch):
    monkeypatch.setattr(execute, "_LEAST_WAIT", {"cpu": 3.0, "cuda": 3.0})
    monkeypatch.setattr(execute, "_PATIENCE", 2)
    done = cli("gate", *pair(GOOD, "def double(x):\n    while x.storage_offset(): pass\n    return x + x"))
    assert done.status == 1
    assert done.found(id="numerics.double.forward.input-offset")[0]["new"]["state"] == "hung"


TWO_OPS = (
    SUITE
    + """
    halve = Op("halve", alike(["x"], shapes()), lambda x: x / 2, dtypes=["float32"])
    binding.op("halve")(lambda x: lookup("toy.halve")(x))
"""
)
HALVE = "import torch\ndef halve(x):\n    return x * torch.tensor(0.5)\n"


def spoiling(pair, statement):
    """`double` does this on one class of input, and `halve` runs after it in the same worker."""
    bad = f"def double(x):\n    if x.storage_offset():\n        {statement}\n    return x + x\n"
    return [*pair(HALVE + GOOD, HALVE + bad, TWO_OPS), "--jobs", 1, "--cases", 1, "--full"]


def only_double_regressed(done):
    assert {f["op"] for f in done.found(status="regressed")} == {"double"}
    assert {f["status"] for f in done.found(op="halve")} == {"same"}
    return " ".join(f["summary"] for f in done.found(status="regressed"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a process holds")
@pytest.mark.extended
def test_a_release_that_eats_memory_is_stopped(cli, pair, monkeypatch):
    monkeypatch.setattr(memory_limit, "limit", lambda: 600_000_000)
    done = cli(
        "gate",
        *spoiling(pair, "list(iter(lambda: bytearray(b'x') * 10**7, None))"),
        "--device",
        "cpu",
    )
    assert "holding more than 0.6 GB of memory" in only_double_regressed(done)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)", "the default dtype to torch.float64; gradient recording to False"),
        ("torch.set_default_device('meta'); torch.set_float32_matmul_precision('high')", "the default device to meta; the precision of float32 products to tf32"),
    ],
)  # fmt: skip
def test_changed_global_settings_are_that_case_s_fault_alone(cli, pair, statement, words):
    assert words in only_double_regressed(cli("gate", *spoiling(pair, statement)))


def test_a_setting_that_an_import_now_changes_is_a_regression(cli, pair):
    done = cli(
        "gate", *pair(GOOD, "import torch\ntorch.set_default_dtype(torch.float64)\n" + GOOD), "--cases", 1
    )
    assert "toy now sets the default dtype to torch.float64 when it is imported" in done.words
    assert (done.status, {f["kind"] for f in done.found(status="regressed")}) == (1, {"api"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_dead_cuda_context_is_that_case_s_outcome(cli, pair):
    done = cli("gate", *spoiling(pair, "x.new_ones(1)[torch.tensor([9], device=x.device)].item()"))
    assert "crashes" in only_double_regressed(done)


def test_without_triton_torch_ops_run_and_the_rest_say_why_not(cli, pair, write, tmp_path, monkeypatch):
    write(tmp_path, {"hide/sitecustomize.py": "import sys; sys.modules['triton'] = None"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hide"), prepend=":")
    done = cli("check", "impl", "--op", "transpose", "--cases", 1, "--device", "cpu")
    assert done.status == 0
    assert "ordinary" in done.classes(status="same")
    done = cli("compare", *pair("import triton", "import triton"))
    assert (done.status, "it needs Triton" in done.words) == (3, True)


@pytest.mark.parametrize(
    ("right", "wrong", "line"),
    [
        ("2 * x", "2 * y", 5),
        ('lookup("toy', 'lokup("toy', 10),
        ('op("double")', 'op("duble")', 8),
        ("def call", "df call", 9),
    ],
)
def test_a_suite_s_mistake_is_named_by_line_and_blames_no_release(cli, pair, right, wrong, line):
    done = cli("gate", *pair(GOOD, GOOD, SUITE.replace(right, wrong)))
    assert (done.status, f"suite.py, line {line}" in done.err) == (2, True), done.err


def test_the_package_s_own_tests_are_diffed(cli, pair, write, tmp_path):
    tests = """
        import os, toy
        def test_broken(): assert toy.double(2) == 4
        def test_crash(): toy.double(1) == 2 or os.abort()
        def test_mended(): assert toy.double(1) == 3
        def test_steady(): assert toy.double(0) == 0
    """
    old, new, *_ = pair(GOOD, "def double(x):\n    return 3 * x")
    done = cli("gate", old, new, "--pytest", write(tmp_path, {"tests/test_toy.py": tests}) / "tests")
    statuses = {f["op"].rpartition("_")[2]: f["status"] for f in done.found(aspect="test")}
    assert (done.status, statuses) == (
        1,
        {"broken": "regressed", "crash": "regressed", "mended": "fixed", "steady": "same"},
    )


def test_sigterm_leaves_an_incomplete_report_and_no_process(pair, tmp_path, cli):
    command = [
        sys.executable,
        "-m",
        "harness",
        "gate",
        *pair(GOOD, GOOD),
        "--full",
        "--budget",
        "600",
        "--out",
        tmp_path / "out",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("numerics"))
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), "Traceback" in process.stderr.read()) == (3, False)
    assert "The run was interrupted" in cli("report", tmp_path / "out").words
    assert (
        str(tmp_path) not in subprocess.run(["ps", "axww"], capture_output=True, text=True, check=True).stdout
    )


def test_the_documented_suite_finds_a_wrong_gradient(cli, pair):
    suite = re.search(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/suites.md").read_text(), re.DOTALL
    )[1]
    good = "import torch\ndef swiglu(gate, up):\n    return torch.nn.functional.silu(gate) * up"
    done = cli("gate", *pair(good, good + ".detach()", suite.replace("mykernels", "toy")), "--cases", 1)
    assert {(f["op"], f["aspect"]) for f in done.found(status="regressed")} == {("swiglu", "backward")}
    assert "rms_norm: it has no toy.rms_norm" in done.words


def test_the_documented_recipe_finds_a_parameter_s_wrong_gradient(cli, pair):
    _, suite = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/suites.md").read_text(), re.DOTALL
    )
    good = "import torch\nclass Scale(torch.nn.Module):\n    def __init__(self, width):\n        super().__init__()\n"
    good += "        self.weight = torch.nn.Parameter(torch.ones(width))\n    def forward(self, x):\n        return x * self.weight"
    done = cli("gate", *pair(good, good + ".detach()", suite.replace("mykernels", "toy")), "--cases", 1)
    assert {(f["aspect"], f["new"]["output"]) for f in done.found(status="regressed")} == {
        ("backward", "weight")
    }


def test_an_old_bug_in_most_of_a_class_does_not_hide_a_new_one_in_the_rest(cli, pair):
    old = "def double(x):\n    return x * (3 if x.storage_offset() and len(x) > 2 else 2)"
    for seed in range(3):
        done = cli("gate", *pair(old, old.replace(" and len(x) > 2", "")), "--seed", seed)
        assert "input offset" in done.classes(status="regressed")


@pytest.mark.parametrize(
    ("result", "classes"),
    [
        ("x * 2", set()),
        ("2 * x if x.is_contiguous() else x", {"one row, input sliced"}),
        ("2 * x.clamp(max=1e12)", {"one row, any larger scale"}),
    ],
)
def test_an_old_bug_in_every_ordinary_case_does_not_hide_a_new_one(cli, pair, result, classes):
    suite = """
        from hypothesis import strategies as st
        from harness import Binding, Floats, Op, lookup

        def sized(*shape):
            return st.just({"x": Floats(shape, grad=False)})

        named = {"five rows": sized(5, 8), "one row": sized(8)}
        double = Op("double", sized(4, 8), lambda x: 2 * x, classes=named, dtypes=["float32"])
        binding = Binding("toy")
        binding.op("double")(lambda x: lookup("toy.double")(x))
    """
    source = "def double(x):\n    if x.dim() > 1:\n        return 3 * x\n    return {}\n"
    done = cli("gate", *pair(source.format("x + x"), source.format(result), suite), "--cases=1")
    assert done.status == bool(classes)
    assert classes <= done.classes(status="regressed")


@pytest.mark.parametrize(
    ("bias", "found_in"),
    [
        ("bias * 1", None),
        ("bias if bias.is_contiguous() else -bias", "a bias, input transposed"),
        ("bias.clamp(max=1e12)", "a bias, any larger scale"),
    ],
)
def test_a_line_that_only_a_named_class_runs_gets_other_layouts_and_values(cli, pair, bias, found_in):
    suite = """
        from hypothesis import strategies as st
        from harness import Binding, Floats, Op, lookup

        def case(rows, bias=None):
            return st.just({"x": Floats((rows, 8), grad=False), "bias": bias})

        named = {f"{rows} rows": case(rows) for rows in range(5, 25)}
        named["a bias"] = case(4, Floats((4, 8), grad=False))
        oracle = lambda x, bias: x if bias is None else x + bias
        add = Op("add", case(4), oracle, classes=named, dtypes=["float32"])
        binding = Binding("toy")
        binding.op("add")(lambda x, bias: lookup("toy.add")(x, bias))
    """
    source = "def add(x, bias):\n    if bias is None:\n        return x.clone()\n    return x + ({})\n"
    done = cli("gate", *pair(source.format("bias"), source.format(bias), suite), "--cases=1")
    assert done.status == bool(found_in)
    assert not found_in or found_in in done.classes(status="regressed")


def test_an_installed_suite_is_listed(cli, write, tmp_path, monkeypatch):
    files = {
        "toy_suite.py": SUITE,
        "toy_suite-1.dist-info/METADATA": "Name: toy-suite\nVersion: 1",
        "toy_suite-1.dist-info/entry_points.txt": "[kernel_harness.suites]\ntoy = toy_suite",
    }
    monkeypatch.syspath_prepend(write(tmp_path, files))
    assert " double toy " in cli("list").words
