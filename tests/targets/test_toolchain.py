"""A version of Triton that the emulator was not tested on gets a self-test, and an error of ours is no finding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.common.errors import HarnessError
from harness.targets import toolchain

triton = pytest.importorskip("triton")
PACKAGE = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, y, n):
    at = tl.arange(0, 8192)
    tl.store(y + at, 2 * tl.load(x + at, at < n, other=0), at < n)

def double(x):
    y = x.new_empty(x.shape)
    kernel[(1,)](x.contiguous(), y, x.numel())
    return y
"""
PROJECT = {
    "old/toy/__init__.py": PACKAGE,
    "new/toy/__init__.py": PACKAGE,
    "train.py": "import torch, toy\ntoy.double(torch.ones(5, device='cuda'))",
}
COMPARE = ["compare", "old", "new", "--script", "train.py", "--only", "numerics", "--cases", "1"]
COMPARE += ["--device", "cpu", "--out", "report"]
# As if a new Triton had renamed an attribute in its IR.
RENAMING = """
from triton._C.libtriton import ir
text_of = ir.module.str
ir.module.str = lambda module: text_of(module).replace("predicate =", "condition =")
"""


@pytest.fixture
def triton_as(tmp_path, monkeypatch, empty_cache):
    """A folder with the installed Triton under another version, and with more code at the end of its import."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "compiled"))

    def make(version, addition=""):
        folder = tmp_path / f"with-{version}"
        (folder / "triton").mkdir(parents=True)
        real = Path(triton.__file__)
        for path in real.parent.iterdir():
            if path.name not in (real.name, "__pycache__"):
                (folder / "triton" / path.name).symlink_to(path)
        (folder / "triton" / real.name).write_text(real.read_text() + addition)
        if version:
            metadata = folder / f"triton-{version}.dist-info"
            metadata.mkdir()
            (metadata / "METADATA").write_text(f"Name: triton\nVersion: {version}\n")
            (metadata / "entry_points.txt").write_text("[triton.backends]\nnvidia = triton.backends.nvidia\n")
        return folder

    return make


def harness(first, *arguments, cwd):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(first), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "harness", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("version", ["3.6.0", "3.9.1+git1234"])
def test_a_supported_version_gets_no_self_test(triton_as, version):
    toolchain.require_working_emulator([triton_as(version, "raise ImportError")])


def test_a_self_test_that_passed_is_not_run_again(triton_as, tmp_path):
    imports = tmp_path / "imports"
    folder = triton_as("3.10.0", f"with open({str(imports)!r}, 'a') as log: log.write('.')")
    for _ in range(2):
        toolchain.require_working_emulator([folder])
    assert imports.read_text() == "."


@pytest.mark.parametrize(("version", "pin"), [("3.5.1", "3.6"), ("4.0.0", "3.9"), ("", "3.9")])
def test_the_nearest_supported_version_is_advised(triton_as, version, pin):
    with pytest.raises(HarnessError) as failed:
        toolchain.require_working_emulator([triton_as(version, "raise ImportError('moved')")])
    assert f"pip install 'triton=={pin}.*'" in str(failed.value)
    assert "ImportError: moved" in str(failed.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["run", "train.py"], ["record", "--target", "old", "--out", "train.calls", "train.py"], COMPARE],
    ids=lambda command: command[0],
)
def test_each_command_stops_if_the_self_test_fails(triton_as, write, tmp_path, command):
    done = harness(triton_as("4.0.0", RENAMING), *command, cwd=write(tmp_path, PROJECT))
    assert done.returncode == 3, done.stderr
    assert "fails its self-test on triton 4.0.0" in done.stderr and "'triton==3.9.*'" in done.stderr
    assert "KeyError: 'predicate'" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_an_error_in_the_emulator_is_not_the_scripts_or_the_releases(triton_as, write, tmp_path):
    folder = triton_as("3.9.0", RENAMING)
    done = harness(folder, *COMPARE, cwd=write(tmp_path, PROJECT))
    findings = json.loads((tmp_path / "report/report.json").read_text())["findings"]
    assert {finding["status"] for finding in findings} == {"not-checked"}, done.stdout
    assert any("a bug in kernel-harness (KeyError: 'predicate'" in each["summary"] for each in findings)
    assert "the emulator could not go on at train.py:2" in " ".join(done.stdout.split())
    assert (
        harness(folder, "record", "--target", "old", "--out", "calls", "train.py", cwd=tmp_path).returncode
        == 3
    )
