"""Correct code, written in the many ways that real packages write it, is never called wrong."""

import pytest

from tests.support.triton_features import skip_without_block_pointers

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("idioms")]

SOURCE = """
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def plain(x, y, n, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)

@triton.jit
def blocked(x, y, n, B: tl.constexpr, CHECK: tl.constexpr):
    source = tl.make_block_ptr(x, (n,), (1,), (tl.program_id(0) * B,), (B,), (0,))
    target = tl.make_block_ptr(y, (n,), (1,), (tl.program_id(0) * B,), (B,), (0,))
    values = tl.load(source, boundary_check=(0,)) if CHECK else tl.load(source)
    tl.store(target, values * 2, boundary_check=(0,))

@triton.jit
def described(x, y):
    y.store([tl.program_id(0) * 64], x.load([tl.program_id(0) * 64]) * 2)

@triton.jit
def warped(x, y, n, B: tl.constexpr):
    plain(x, y, n + (tl.extra.cuda.globaltimer() < 0), B)

@triton.jit
def misspelt(x, y, n, B: tl.constexpr):
    plain(x, y, n + tl.num_warps_in_all(), B)

def run(kernel, x, *constants):
    y = x.new_empty(x.shape)
    kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y, x.numel(), 64, *constants)
    return y

def block_pointer(x):
    return run(blocked, x, True)

def unchecked_block_pointer(x):
    return run(blocked, x, False)

def descriptor(x):
    pair = x.flatten().clone(), x.new_empty(x.numel())
    described[(triton.cdiv(x.numel(), 64),)](*(TensorDescriptor.from_tensor(t, [64]) for t in pair))
    return pair[1].view(x.shape)

def device_and_ranges(x):
    with torch.cuda.device(x.device), torch.cuda.device(x.device.index), torch.cuda.nvtx.range("twice"):
        torch.cuda.synchronize()
        return run(plain, x)

def resized(x):
    return x.new_empty(1).resize_(x.shape).copy_(x * 2)

def registers(x):
    plain.warmup(x, x, 1, 64, grid=(1,)).n_regs
    return run(plain, x)

library = torch.library.Library("idioms", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: run(plain, x), "CUDA")

def cuda_operator(x):
    return torch.ops.idioms.twice(x)

def device_module(x):
    with getattr(torch, x.device.type).device(x.device):
        return run(plain, x)

def asks_the_driver(x):
    try:
        triton.runtime.driver.active.get_current_target()
    except RuntimeError:
        return run(plain, x)
    return run(plain, x.cuda())

def beyond_the_device(x):
    return run(warped, x)

def beyond_the_compiler(x):
    return run(misspelt, x)
"""
RIGHT = [
    "block_pointer", "descriptor", "device_and_ranges", "resized", "registers", "cuda_operator", "asks_the_driver", "device_module",
]  # fmt: skip
GAPS = {"beyond_the_device": "cannot execute the inline assembly `mov.u64 $0, %globaltimer`"}
WRONG = {"unchecked_block_pointer": "reads out of bounds", "beyond_the_compiler": "num_warps_in_all"}
SUITE = f"""
from hypothesis import strategies as st
from harness import Binding, Floats, Op, lookup

binding = Binding("idioms")
for name in {[*RIGHT, *GAPS, *WRONG]}:
    cases = st.just({{"x": Floats((3, 25), grad=False)}})
    globals()[name] = Op(name, cases, lambda x: x * 2, dtypes=["float32"])
    binding.op(name)(lambda x, name=name: lookup("idioms." + name)(x))
"""


@pytest.fixture(scope="module")
def checked(cli, write, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("idioms"), {"code/idioms/__init__.py": SOURCE, "suite.py": SUITE})
    return cli("check", "code", "--suite", "suite.py", "--cases", 1, "--device", "cpu", cwd=folder)


def summaries(checked, op, status):
    if op.endswith("block_pointer"):
        skip_without_block_pointers(SOURCE)
    return " ".join(finding["summary"] for finding in checked.found(op=op, status=status))


@pytest.mark.parametrize("op", RIGHT)
def test_it_runs_and_is_right(checked, op):
    assert summaries(checked, op, "regressed") == ""
    assert "ordinary" in checked.classes(op=op, status="same")


@pytest.mark.parametrize("op", GAPS)
def test_what_needs_a_gpu_is_not_checked(checked, op):
    assert summaries(checked, op, "regressed") == ""
    assert GAPS[op] in summaries(checked, op, "not-checked")


@pytest.mark.parametrize("op", WRONG)
def test_a_real_fault_beside_them_is_still_found(checked, op):
    assert WRONG[op] in summaries(checked, op, "regressed")


def test_kernels_are_compiled_inside_a_device_context(checked):
    assert checked.classes(op="device_and_ranges", aspect="compiled for sm_90") == {"plain"}
