"""The repaired interpreter gives what a GPU gives. With a GPU at hand, the table is checked against it."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("interpreter")

ON_A_GPU = {
    "conjunction": [2, 1, 1, 2],
    "runtime_loop_bound": [1, 2, 3, 0],
    "loop_variable_truncates": [0, 0, -1, 0],
    "float_argument": [1, 1, 0, 0],
    "maximum_skips_nan": [5, 5, 9, 9],
    "library_functions": [2, 3, 3, 3],
    "index_arithmetic": [3, 3, 2, 2],
    "methods_and_builtins": [6, 9, 0, 0],
    "small_dot": "refused",
}


@functools.cache
def results(device, name="kernels_with_known_results.py", packages=None):
    environment = os.environ | ({"PYTHONPATH": str(packages)} if packages else {})
    command = [sys.executable, Path(__file__).with_name(name), device]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("kernel", ON_A_GPU)
def test_kernel(kernel, device):
    assert results(device)[kernel] == ON_A_GPU[kernel]


@pytest.mark.parametrize("mode", ["cpu", "compile", *["cuda"] * torch.cuda.is_available()])
def test_correct_kernels_across_the_language_give_what_torch_does(mode):
    found = {name: problem for name, problem in results(mode, "language_tour.py").items() if problem}
    gaps = {"eight_bit_floats": "Gap: Triton's interpreter rounds 8-bit floats wrongly; run on a GPU"}
    assert found == (gaps if mode == "cpu" else {})


def test_the_repairs_hold_on_a_newer_triton_than_the_pinned_one(tmp_path):
    flags = ["--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "triton==3.9.0"], check=True)
    found = results("cpu", "language_tour.py", packages=tmp_path)
    assert "removed" in found["block_pointers"]
    assert {name for name, problem in found.items() if problem} == {"block_pointers", "eight_bit_floats"}
