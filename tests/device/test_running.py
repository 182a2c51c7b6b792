"""`harness run` as its users meet it."""

import os
import subprocess
import sys
import textwrap

import pytest

from harness.targets import cache

triton = pytest.importorskip("triton")
SCRIPT = """
import sys, torch, triton, triton.language as tl

@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 16), 1)

x = torch.zeros(int(sys.argv[1]), device="cuda")
fill[(1,)](x)
print(torch.cuda.get_device_name(), x.sum().item(), sys.argv[2:])
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, **options)


def test_the_self_test_passes():
    done = python("harness.device.self_test", str(cache.devices()))
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_comparison_of_a_script_finds_a_wrong_kernel(cli, write, tmp_path):
    package = SCRIPT.partition("x = torch")[0] + textwrap.dedent("""
        def ones_like(x):
            y = x.new_zeros(16)
            fill[(1,)](y)
            return y
    """)
    files = {
        "old/toy/__init__.py": package,
        "new/toy/__init__.py": package.replace("16), 1)", "16), 2)"),
        "train.py": "import torch, toy\ntoy.ones_like(torch.randn(16, device='cuda'))",
    }
    flags = ["--script", "train.py", "--only", "numerics", "--no-causes", "--cases", 1, "--device", "cpu"]
    done = cli("compare", "old", "new", *flags, cwd=write(tmp_path, files))
    assert (done.status, done.report["unfinished"]) == (0, []), done.out
    assert done.out.startswith("NOT SAFE") and "toy.ones_like" in done.words
    assert f"triton {triton.__version__}" in done.words


@pytest.mark.slow
def test_a_script_runs_and_a_fault_points_at_its_line(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python("harness", "run", "--architecture", "sm_80", "train.py", "16", "--target", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "NVIDIA A100-SXM4-80GB 16.0 ['--target']\n")
    done = python("harness", "run", "-m", "train", "15", cwd=tmp_path)
    assert done.returncode == 1
    assert "fill writes out of bounds" in done.stderr
    assert 'train.py", line 6\n    tl.store(x + tl.arange(0, 16), 1)' in done.stderr


@pytest.mark.parametrize("is_set_by_the_script", [False, True])
def test_asking_for_tritons_interpreter_changes_nothing(tmp_path, is_set_by_the_script):
    opening = "import os; os.environ['TRITON_INTERPRET'] = '1'" if is_set_by_the_script else ""
    # `tl.sum` is a jitted function of Triton's own.
    (tmp_path / "train.py").write_text(opening + SCRIPT.replace(", 1)", ", tl.sum(tl.arange(0, 2)))"))
    environment = os.environ | ({} if is_set_by_the_script else {"TRITON_INTERPRET": "1"})
    done = python("harness", "run", "train.py", "15", cwd=tmp_path, env=environment)
    assert " 15.0 " in done.stdout, done.stderr
    assert "fill writes out of bounds" in done.stderr


@pytest.mark.parametrize(("arguments", "words"), [([], "Give a script"), (["pytest"], "-m pytest")])
def test_a_wrong_command_gets_a_way_out(cli, arguments, words):
    done = cli("run", *arguments)
    assert (done.status, words in done.err) == (2, True)


@pytest.mark.slow
def test_a_kernel_compiled_for_a_gpu_gives_its_lines_in_any_copy_of_its_source(write, tmp_path):
    asking = """
from harness.device.triton.inspection import source_lines
print((__file__, 6) in source_lines(fill[(1,)](x).for_gpu))
"""
    for folder in ("the first copy é", "the second"):
        script = write(tmp_path / folder, {"script.py": SCRIPT + asking}) / "script.py"
        done = python(
            "harness", "run", script, "16", env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
        )
        assert done.stdout.endswith("True\n"), done.stderr


@pytest.mark.slow
def test_a_benchmark_runs_once_and_its_times_are_said_to_be_the_cpu_s(tmp_path):
    timing = """
calls = []
for _ in range(2):
    triton.testing.do_bench(lambda: calls.append(fill[(1,)](x)))
print(len(calls))
"""
    (tmp_path / "train.py").write_text(SCRIPT + timing)
    done = python("harness", "run", "train.py", "16", cwd=tmp_path)
    assert (done.stdout.endswith("\n2\n"), done.stderr.count("say nothing about a GPU")) == (True, 1), (
        done.stderr
    )


@pytest.mark.extended
def test_inductor_s_kernels_run_on_the_device(tmp_path):
    script = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.LayerNorm(33), torch.nn.GELU()).cuda()
x = torch.randn(7, 16, device="cuda", requires_grad=True)
results = [(y := each(x), *torch.autograd.grad(y.square().sum(), x)) for each in (torch.compile(model), model)]
torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
"""
    (tmp_path / "train.py").write_text(script)
    done = python("harness", "run", "--profile", "train.py", cwd=tmp_path)
    assert (done.returncode, "fused_gelu_native_layer_norm" in done.stderr) == (0, True), done.stderr
