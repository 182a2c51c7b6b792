"""What a user who gives a script is told."""

import json

import pytest

from tests.support.local_index import wheel

TWICE = "def twice(x):\n    return x + x\ndef unused(x):\n    return x + 1\n"
TRAINING = """
    model = torch.nn.Linear(8, 40); optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        toy.twice(model(torch.randn(4, 8))).square().mean().backward()
        optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.slow
def test_safe_says_how_much_was_run_and_not_what_the_script_never_uses(gate, cli):
    done = gate(TWICE, {"x + x": "x * 3 - x", "x + 1": "1 + x"}, TRAINING, "--steps", 4)
    assert (done.status, done.out.splitlines()[0]) == (0, "SAFE  toy old -> new is safe for train.py"), (
        done.out
    )
    assert "the first 4 steps, 4 calls" in done.words and "UNCHECKED" not in done.out
    (run,) = done.report["program"]["runs"]
    assert [point["step"] for point in run["differences"]] == [1, 2, 3, 4]
    assert "train.py, step by step" in cli("report", done.folder, "--format", "html").out


@pytest.mark.slow
def test_a_fault_that_only_the_run_shows_has_its_step_and_its_hunk(gate):
    package = "CALLS = []\ndef twice(x):\n    CALLS.append(1)\n    return x * min(len(CALLS), 2)\ndef unused(x):\n    return x + 1\n"
    script = "toy.CALLS.clear()\n" + "\n".join(line[4:] for line in TRAINING.splitlines())
    edits = {"min(len(CALLS), 2)": "(min(len(CALLS), 2) + (len(CALLS) == 5))", "x + 1": "1 + x"}
    done = gate(package, edits, script)
    (finding,) = done.found(input_class="in train.py")
    assert (done.status, finding["op"], finding["step"], finding["place"]) == (
        1,
        "toy.twice",
        5,
        "train.py:6",
    )
    assert [(cause["symbol"], cause["proven"]) for cause in finding["cause"]] == [("twice", True)]
    assert done.out.startswith("NOT SAFE  toy old -> new changes the results of train.py\n")


@pytest.mark.slow
@pytest.mark.extended
def test_a_graph_break_fails_a_script_that_asks_for_one_graph(gate):
    script = "torch.compile(toy.twice, fullgraph=True)(torch.ones(3))"
    done = gate(TWICE, {"return x + x": "print(end=''); return x + x"}, script, "--no-causes")
    assert (done.status, "makes train.py fail" in done.words) == (1, True), done.out
    assert "only with torch.compile on" in done.words


@pytest.mark.slow
@pytest.mark.extended
def test_a_compiled_model_is_compared_as_it_is_written_too(gate):
    script = """
        class Model(torch.nn.Linear):
            def forward(self, x):
                return toy.twice(super().forward(x))
        model = torch.compile(Model(8, 40), fullgraph=True)
        optimizer = torch.optim.SGD(model._orig_mod.parameters(), 0.01)
        for step in range(3):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
        torch.save(model.state_dict(), "model.pt")
    """
    done = gate(TWICE, {"x + x": "x * 3 - x"}, script)
    assert (done.out.split()[0], done.report["program"]["runs"][0]["runs"]) == ("SAFE", 8), done.out


@pytest.mark.slow
def test_a_gate_that_fails_on_a_test_does_not_open_with_safe(pull_request):
    files = {
        "toy/__init__.py": TWICE,
        "train.py": "import torch, toy\ntoy.twice(torch.ones(2))",
        "tests/test_toy.py": "import toy\ndef test_unused():\n    assert toy.unused(1) == 2",
    }
    edits = {"toy/__init__.py": ("x + 1", "x + 2")}
    done = pull_request(files, edits, settings='pytest = ["tests"]\nscripts = ["train.py"]')
    assert (done.status, "SAFE" in done.out, "1 test stopped passing" in done.words) == (1, False, True), (
        done.out
    )


def notebook(*cells):
    made = [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells]
    return "\ufeff" + json.dumps({"nbformat": 4, "cells": made})


@pytest.mark.slow
def test_a_notebook_is_a_script(gate):
    text = notebook(
        ("code", "!pip install toy\n%matplotlib inline\nimport torch, toy\n%env SIZE=8"),
        ("markdown", "# Training"),
        (
            "code",
            "%%time\nimport os\nx = torch.randn(int(os.environ['SIZE'])\n  % 100)\n%time y = toy.twice(x)\ndisplay(y)",
        ),
    )
    done = gate(TWICE, {"x + x": "x * 3"}, text, "--no-causes", name="train.ipynb")
    assert [finding["place"] for finding in done.found(input_class="in train.ipynb")] == [
        "train.ipynb, cell 3, line 5"
    ]
    assert "2 shell commands and magics of train.ipynb did not run" in done.words


@pytest.mark.parametrize("text", ["print(1)", '{"worksheets": []}', ""])
def test_a_damaged_notebook_is_refused(gate, text):
    done = gate(TWICE, {}, text, name="train.ipynb")
    assert (done.status, "train.ipynb" in done.err) == (2, True), done.err


@pytest.mark.slow
@pytest.mark.extended
def test_the_cause_names_the_package_among_several(cli, index, write, tmp_path):
    for version, factor in (("1.0", 2), ("2.0", 3)):
        wheel(index.folder, version, f"FACTOR = {factor}", "scale")
        wheel(index.folder, version, f"NAME = {version!r}", "other")
    package = "import scale, other\ndef twice(x):\n    return x * scale.FACTOR\n"
    script = "import torch, toy\ntoy.twice(torch.randn(64))"
    write(
        tmp_path,
        {"old/toy/__init__.py": package, "new/toy/__init__.py": package + "SPARE = 1", "train.py": script},
    )
    pins = [
        f"--{side}-with={name}=={version}"
        for side, version in (("old", 1), ("new", 2))
        for name in ("scale", "other")
    ]
    done = cli(
        "gate", "old", "new", *pins, "--script", "train.py", "--only", "numerics", "--cases", 1, cwd=tmp_path
    )
    causes = {
        (cause["file"], cause["proven"]) for f in done.found(status="regressed") for cause in f["cause"]
    }
    assert (done.status, causes) == (1, {("scale", True)}), done.out + done.err


@pytest.mark.slow
def test_bisection_and_history_run_the_script(cli, git, write, tmp_path):
    package = "import os\ndef twice(x):\n    return x * 2 if os.environ.get('FUSED') else x + x\n"
    write(
        tmp_path, {"train.py": "import os, torch, toy\nos.environ['FUSED'] = '1'\ntoy.twice(torch.randn(64))"}
    )
    git(tmp_path, "init")
    for text in (package, package.replace("* 2", "* 3"), package.replace("* 2", "* 3") + "SPARE = 1"):
        write(tmp_path, {"toy/__init__.py": text})
        git(tmp_path, "add", ".")
        git(tmp_path, "commit", "-m", "a")
    flags = ["--package", "toy", "--script", "train.py", "--cases", 1, "--only", "numerics"]
    bad = git(tmp_path, "rev-parse", "HEAD~1").strip()
    assert (
        f"first bad one is git:{bad}" in cli("bisect", "git:HEAD~2", "git:HEAD", *flags, cwd=tmp_path).words
    )
    history = cli("history", "git:HEAD~2", "git:HEAD~1", *flags, "--all", cwd=tmp_path)
    assert "in train.py" in history.words, history.out


KERNELS = """
    import torch, triton, triton.language as tl

    @triton.jit
    def _load(x):
        return tl.load(tl.make_block_ptr(x, (16,), (1,), (0,), (16,), (0,)))

    @triton.jit
    def count(x, n):
        tl.store(n, tl.sum((_load(x) < 9).to(tl.int32)))

    @triton.jit
    def plain(x):
        tl.store(x + tl.arange(0, 16), 1.0)

    @triton.jit
    def double(x):
        block = tl.make_block_ptr(x, (16,), (1,), (0,), (16,), (0,))
        tl.store(block, 2 * tl.load(block))

    x, n = torch.randn(16, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    count[(1,)](x, n)
    plain[(1,)](x)
    for _ in range(n.item() // 16):
        double[(1,)](x)
"""


@pytest.mark.slow
@pytest.mark.extended
def test_every_kernel_that_another_triton_cannot_compile_is_listed(cli, write, tmp_path):
    write(tmp_path, {"train.py": KERNELS})
    done = cli("gate", "triton==3.7.1", "triton==3.9.0", "--script", "train.py", cwd=tmp_path)
    broken = [(finding["op"], finding["place"]) for finding in done.found(status="regressed")]
    assert (done.status, broken) == (1, [("count", "train.py:6"), ("double", "train.py:18")]), done.out
    assert "Triton's front end" in done.words


@pytest.mark.slow
def test_torch_under_a_script_gets_the_emulated_gpu_and_no_suite(cli, write, tmp_path):
    pytest.importorskip("triton")
    write(tmp_path, {"train.py": "import torch\nprint(torch.nn.Linear(4, 4).cuda()(torch.ones(4).cuda()))"})
    done = cli("gate", "installed", "installed", "--package", "torch", "--script", "train.py", cwd=tmp_path)
    assert (done.status, done.out.split()[0], done.report["run"]["ops"]) == (0, "SAFE", []), done.out


def test_a_toolchain_is_compared_on_a_script_only(cli, write, tmp_path):
    write(tmp_path, {"test_a.py": ""})
    done = cli("compare", "triton==3.6.0", "triton==3.7.1", "--pytest", "test_a.py", cwd=tmp_path)
    assert (done.status, "--script" in done.err) == (2, True)
