"""Every kind of call is recorded and made again, and a one-line fault in each is found."""

import subprocess
import sys

import pytest

from tests.recording.toy import OPS, PACKAGE, SCRIPT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("replay")]

FAULTS = {
    "toy.nested": ("/ options.mode.value", "* 1.01 / options.mode.value"),
    "toy.is_shared": ("x + y\n", "x + y if x is not y else x\n"),
    "toy.add_into": ("out.add_(", "out.copy_("),
    "toy.Norm": ("if self.training:", "if True:"),
    "toy.Momentum": ('moment.mul_(group["beta"])', 'moment.mul_(group["beta"] if group["lr"] == 0.5 else 0)'),
}


@pytest.fixture(scope="module")
def folder(write, tmp_path_factory):
    faulty = PACKAGE
    for right, wrong in FAULTS.values():
        assert faulty.count(right) == 1
        faulty = faulty.replace(right, wrong)
    files = {"old/toy/__init__.py": PACKAGE, "new/toy/__init__.py": faulty, "train.py": SCRIPT}
    return write(tmp_path_factory.mktemp("replay"), files)


@pytest.fixture(scope="module")
def compared(cli, folder):
    return cli("gate", "old", "new", "--script", "train.py", "--cases", 1, "--only", "numerics", cwd=folder)


def test_each_outermost_call_is_an_op(compared):
    assert set(compared.report["run"]["ops"]) == OPS
    assert compared.report["program"]["calls"]["toy.add_into"] == "train.py:16"


def test_the_faults_are_found_and_traced_and_nothing_else_is(compared):
    regressions = compared.found(status="regressed", kind="numerics")
    assert (compared.status, {finding["op"] for finding in regressions}) == (1, set(FAULTS))
    for finding in regressions:
        assert [(cause["symbol"].split(".")[0], cause["proven"]) for cause in finding["cause"]] == [
            (finding["op"][4:], True)
        ]
    assert compared.found(status="pre-existing") == []


def test_the_first_line_answers_for_the_program(compared):
    assert compared.out.startswith("NOT SAFE  toy old -> new changes the results of train.py\n")
    assert ": 3 steps, 14 calls" in compared.words


def test_a_call_that_cannot_be_recorded_is_listed_with_its_reason(compared):
    reasons = {finding["op"]: finding["summary"] for finding in compared.found(aspect="call")}
    assert reasons.keys() == {"toy.apply", "toy.version"}
    assert "`function` is code of the program's own" in reasons["toy.apply"]


@pytest.mark.parametrize("op", ["toy.nested", "toy.add_into", "toy.Norm", "toy.Momentum"])
def test_a_reproducer_needs_only_torch_and_the_package(compared, folder, op):
    script = compared.folder / compared.found(id=f"numerics.{op}.forward.ordinary")[0]["reproducer"]
    old, new = (
        subprocess.run(
            [sys.executable, script], env={"PYTHONPATH": folder / side}, capture_output=True, text=True
        )
        for side in ("old", "new")
    )
    assert (old.stdout, "AssertionError" in new.stderr) == ("passed\n", True), old.stderr + new.stderr


@pytest.mark.parametrize("form", ["markdown", "junit", "html", "annotations"])
def test_every_format_shows_it(cli, compared, form):
    assert "add_into" in cli("report", compared.folder, "--format", form).out.replace("\\", "")


@pytest.mark.extended
def test_shards_and_names_choose_among_the_recorded_ops(cli, folder):
    flags = [
        "--script",
        "train.py 1",
        "--cases",
        1,
        "--only",
        "numerics",
        "--no-causes",
        "--op",
        "ADD_INTO",
        "--op",
        "toy.Sq*",
    ]
    shards = [cli("gate", "old", "new", *flags, "--shard", f"{number}/2", cwd=folder) for number in (1, 2)]
    assert [shard.report["run"]["ops"] for shard in shards] == [["toy.Square"], ["toy.add_into"]]
    merged = cli("merge", *(shard.folder for shard in shards))
    assert (merged.report["verdict"], (merged.folder / "recorded.calls").is_file()) == ("regressed", True)


def test_a_module_s_initial_parameters_are_part_of_its_result(cli, write, tmp_path):
    starts = {
        "Dropped": ("torch.zeros(width)", "torch.empty(width)"),
        "Moved": ("torch.ones(width)", "torch.zeros(width)"),
        "Mended": ("torch.empty(width)", "torch.zeros(width)"),
        "Redrawn": ("torch.randn(width)", "torch.randn(2, width)[1]"),
        "Loaded": ("torch.empty(width)", "torch.empty([width])"),
    }
    layer = (
        "class {}(torch.nn.Module):\n"
        "    def __init__(self, width):\n"
        "        super().__init__()\n"
        "        self.weight = torch.nn.Parameter({})\n"
        "    def forward(self, x):\n"
        "        return x * self.weight\n"
    )
    files = {
        f"{side}/toy/__init__.py": "import torch\n"
        + "".join(layer.format(n, s[i]) for n, s in starts.items())
        for i, side in enumerate(("old", "new"))
    }
    files["train.py"] = (
        f"import torch, toy\nfor name in {list(starts)}:\n"
        "    layer = getattr(toy, name)(8)\n"
        "    layer.load_state_dict({'weight': torch.randn(8)})\n"
        "    layer(torch.randn(4, 8))\n"
    )
    flags = ["--script", "train.py", "--cases", 1, "--only", "numerics", "--no-causes"]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    assert {finding["op"] for finding in done.found(status="regressed")} == {"toy.Dropped", "toy.Moved"}
    dropped, moved = (done.found(id=f"numerics.toy.{op}.forward.ordinary")[0] for op in ("Dropped", "Moved"))
    assert "`initial value of self.weight` is missing" in dropped["summary"]
    assert "gives 'all 0', expected 'all 1'" in moved["summary"]
    assert done.found(status="pre-existing") == []


def test_calls_are_timed_as_they_were_made(cli, write, tmp_path):
    files = {
        "old/toy/__init__.py": "def double(x):\n    return x * 2",
        "new/toy/__init__.py": "import torch\ndef double(x):\n    return torch.stack([row * 2 for row in x])",
        "train.py": "import torch, toy\ntoy.double(torch.randn(256, 8))",
    }
    done = cli(
        "gate",
        "old",
        "new",
        "--script",
        "train.py",
        "--only",
        "performance",
        "--no-causes",
        cwd=write(tmp_path, files),
    )
    assert (done.status, done.classes(status="regressed", op="toy.double")) == (1, {"as recorded"})


def test_a_dataclass_with_a_constructor_of_its_own_is_made_again(cli, write, tmp_path):
    package = """
        import dataclasses
        @dataclasses.dataclass
        class Scale:
            root: int
            square: int
            def __init__(self, root):
                self.root, self.square = root, root * root
        def scaled(x, scale):
            return x.contiguous().view(-1) * scale.square
    """
    files = {
        "old/toy/__init__.py": package,
        "new/toy/__init__.py": package.replace(".contiguous()", ""),
        "train.py": "import torch, toy\ntoy.scaled(torch.randn(4, 4), toy.Scale(2))",
    }
    flags = ["--script", "train.py", "--cases", 1, "--only", "numerics", "--no-causes"]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    assert "input transposed" in done.classes(status="regressed"), done.out


def test_an_argument_named_output_and_the_returned_value_are_both_compared(cli, write, tmp_path):
    package = "def {}(x, output):\n    output.copy_(x * {})\n    return x * {}\n"
    files = {
        "old/toy/__init__.py": package.format("written", 2, 3) + package.format("returned", 2, 3),
        "new/toy/__init__.py": package.format("written", 4, 3) + package.format("returned", 2, 4),
        "use.py": "import torch, toy\nfor f in (toy.written, toy.returned): f(torch.randn(4, 8), torch.zeros(4, 8))\n",
    }
    compared = cli(
        "gate", "old", "new", "--script", "use.py", "--cases", 1, "--only", "numerics", "--no-causes",
        cwd=write(tmp_path, files),
    )  # fmt: skip
    for op in ("written", "returned"):
        (finding,) = compared.found(id=f"numerics.toy.{op}.forward.ordinary")
        assert (finding["status"], bool(finding["reproducer"])) == ("regressed", True)
