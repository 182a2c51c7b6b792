"""The emulated GPU is compiled once, and is there in every process that a program starts."""

import os
import subprocess
import sys

import pytest

from harness.device.backend import build
from harness.targets.cache import devices

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 16), 1)

def work(size):
    x = torch.zeros(size, device="cuda")
    fill[(1,)](x)
    print("sum", x.sum().item())
"""
SPAWN = """
if __name__ == "__main__":
    import multiprocessing
    child = multiprocessing.get_context("spawn").Process(target=work, args=[15])
    child.start()
    child.join()
"""
GROUP = """
torch.distributed.init_process_group("nccl")
work(16)
"""


def harness(*arguments, cwd, **variables):
    command = [sys.executable, "-m", "harness", *arguments]
    return subprocess.Popen(command, cwd=cwd, env=os.environ | variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)  # fmt: skip


def ended(process):
    said = process.communicate()[0]
    return process.returncode, said


def test_a_fault_in_a_spawned_process_fails_the_run(write, tmp_path):
    write(tmp_path, {"train.py": KERNEL + SPAWN})
    status, said = ended(harness("run", "train.py", cwd=tmp_path))
    assert (status, "sum 15.0" in said, "fill writes out of bounds" in said) == (1, True, True), said


@pytest.mark.parametrize(
    "command",
    [
        ["pytest", "-n", "1", "-rP", "test_work.py"],
        ["torch.distributed.run", "--nproc-per-node=1", "--master-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"],
    ],
    ids=["xdist", "torchrun"],
)  # fmt: skip
def test_launchers_pass_the_card_on(write, tmp_path, command):
    write(tmp_path, {"test_work.py": KERNEL + "def test_it():\n    work(16)", "train.py": KERNEL + GROUP})
    status, said = ended(harness("run", "-m", *command, cwd=tmp_path))
    assert (status, "sum 16.0" in said) == (0, True), said


def test_a_test_s_child_process_imports_the_release_that_is_being_tested(pull_request):
    test = """
        import subprocess, sys
        def test_child():
            code = "import torch, toy; assert toy.f(torch.ones(1, device='cuda')) == 2"
            subprocess.run([sys.executable, "-c", code], check=True)
    """
    done = pull_request({"toy/__init__.py": "def f(x):\n    return x * 2", "tests/test_toy.py": test}, {"toy/__init__.py": ("2", "3")})  # fmt: skip
    assert [f["summary"].endswith("(before: passed)") for f in done.found(status="regressed")] == [True], (
        done.out
    )


def test_two_runs_share_one_build_and_a_damaged_one_is_made_again(write, tmp_path):
    cache = tmp_path / "cache é"
    # This compiler takes its time, and then copies what the real one made for the other tests.
    compiler = f"""\
        #!/bin/sh
        echo >> {tmp_path}/calls
        for last; do :; done
        sleep 1; cp "{build.built(devices())}/$(basename "$last")" "$last"
    """
    write(tmp_path, {"train.py": KERNEL + "work(16)", "counting": compiler})
    (tmp_path / "counting").chmod(0o755)

    def start():
        return harness(
            "run", "train.py", cwd=tmp_path, HARNESS_CACHE=str(cache), CXX=str(tmp_path / "counting")
        )

    assert list(map(ended, [start(), start()])) == [(0, "sum 16.0\n")] * 2
    assert len((tmp_path / "calls").read_text()) == 2  # The device and NVML.
    (library,) = cache.rglob(build.DEVICE)
    library.write_bytes(library.read_bytes()[:5000])
    assert ended(start()) == (0, "sum 16.0\n")


def test_only_an_emulated_gpu_needs_a_compiler(cli, write, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    package = "def f(x):\n    return x * 2"
    scripts = {
        f"{device}.py": f"import torch, toy\ntoy.f(torch.ones(2, device='{device}'))"
        for device in ("cpu", "cuda")
    }
    write(tmp_path, {"old/toy/__init__.py": package, "new/toy/__init__.py": package + " + 0", **scripts})
    gate = ["gate", "old", "new", "--only", "numerics", "--device", "cpu", "--cases", 1, "--script"]
    assert cli(*gate, "cpu.py", cwd=tmp_path).status == 0
    done = cli(*gate, "cuda.py", cwd=tmp_path)
    record = ["record", "--target", "old", "--out", "calls"]
    for status, said in [
        (done.status, done.err),
        *(ended(harness(*each, "cuda.py", cwd=tmp_path)) for each in (["run"], record)),
    ]:
        assert (status, "Install g++" in said, "Traceback" in said) == (3, True, False), said
