"""`pytest --emulate-gpu`, and the manual's page on debugging a kernel."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import pytest_emulate_gpu
from harness.device import cards

pytest.importorskip("triton")
PAGE = (Path(__file__).parents[2] / "docs/debugging.md").read_text()
TESTS = """
import unittest
import pytest, torch, triton, triton.language as tl

@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 16), 1)

def test_whole():
    assert "A100" in torch.cuda.get_device_name()
    fill[(1,)](torch.zeros(16, device="cuda"))

@pytest.mark.parametrize("turn", range(2))
def test_short(turn):
    fill[(1,)](torch.zeros(3, 5, device="cuda"))

class Case(unittest.TestCase):
    def test_quantised(self):
        torch.quantize_per_tensor(torch.ones(2, device="cuda"), 1.0, 0, torch.qint8)
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, **options)


def test_the_plugin_knows_every_card():
    assert (set(pytest_emulate_gpu.ARCHITECTURES), pytest_emulate_gpu.DEFAULT) == (
        set(cards.CARDS),
        cards.DEFAULT,
    )


def test_the_plugin_does_nothing_unless_it_is_asked(write, tmp_path):
    test = "import sys\ndef test_it(): assert {'torch', 'harness', 'pytest_emulate_gpu'} & set(sys.modules) == {'pytest_emulate_gpu'}"
    done = python("pytest", cwd=write(tmp_path, {"test_it.py": test}))
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["pytest", "--emulate-gpu=sm_80", "-n", "1"],
        ["harness", "run", "--architecture", "sm_80", "-m", "pytest"],
    ],
    ids=["with xdist", "under harness run"],
)
def test_a_fault_fails_its_test_and_a_gap_skips_it(write, tmp_path, command):
    done = python(*command, "--junitxml=out.xml", "test_it.py", cwd=write(tmp_path, {"test_it.py": TESTS}))
    assert (done.returncode, "2 failed, 1 passed, 1 skipped" in done.stdout) == (1, True), (
        done.stdout + done.stderr
    )
    cases = {each.get("name"): each for each in ElementTree.parse(tmp_path / "out.xml").iter("testcase")}
    for text in (done.stdout, cases["test_short[1]"].find("failure").text):
        assert "which is x[3, 0] for the shape [3, 5]" in text
        assert re.search(r"line 7\n +tl.store.*\nlaunched at\n.*line 15", text)
    assert "cannot execute aten::quantize_per_tensor" in cases["test_quantised"].find("skipped").get(
        "message"
    )


@pytest.mark.slow
def test_the_manual_goes_from_a_wrong_kernel_to_its_fix(tmp_path):
    """Each block of the page is a file, an edit, or a command with some of its output."""
    file = tmp_path / "test_row_sums.py"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "COLUMNS": "200",
    }
    blocks = re.findall(r"```(\w+)\n(.*?)```", PAGE.partition("## Reference")[0], re.DOTALL)
    for kind, text in sorted(blocks, key=lambda block: block[0] != "python"):  # The page opens with a run.
        if kind == "python":
            file.write_text(text)
        elif kind == "diff":
            before, after = ("".join(re.findall(rf"^[ {sign}](.*\n)", text, re.M)) for sign in "-+")
            assert before in file.read_text()
            file.write_text(file.read_text().replace(before, after))
        else:
            command, *expected = text.splitlines()
            typed = "".join(
                f"{line.removeprefix('(Pdb) ')}\n" for line in expected if line.startswith("(Pdb) ")
            )
            done = python(
                *shlex.split(command.removeprefix("$ ")), cwd=tmp_path, input=typed, env=environment
            )
            said = (done.stdout + done.stderr).replace(f"{tmp_path}/", "")
            assert [
                line for line in expected if not line.startswith(("(Pdb)", "...")) and line not in said
            ] == [], said
    assert {kind for kind, _ in blocks} == {"python", "diff", "console"}
