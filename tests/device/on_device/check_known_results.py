"""Kernels whose Python means something else than their IR, with the results of a GPU."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def conjunction(out, n):
    at = tl.arange(0, 4)
    tl.store(out + at, (at > 0 and at < n) + 2 * (at == 0 or at == n))


@triton.jit
def runtime_loop_bound(out, n):
    for index in range(n):
        tl.store(out + index, index.to(tl.float32) + 1)


@triton.jit
def loop_variable_truncates(out, n):
    for index in tl.range(1, n):
        tl.store(out + index, -index // 2)


@triton.jit
def float_argument(out, n, scale=0.1):
    tl.store(out, (scale.to(tl.float64) - 0.1 == 0) + 1)
    tl.store(out + 1, (tl.full((), 2048, tl.float16) + scale) > 2048)


@triton.jit
def maximum_skips_nan(out, n):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.maximum(tl.where(at < 2, float("nan"), 9.0), 5.0))


@triton.jit
def library_functions(out, n):
    at = tl.arange(0, 4)
    tl.store(out + at, libdevice.rint(libdevice.rsqrt(at * 0 + 0.25) + libdevice.tanh(at * 100.0)))


@triton.jit
def index_arithmetic(out, n):
    at = tl.arange(0, 2)
    wrapped = (at + 1) * 1073741824 * (n - 1)
    wide = (at.to(tl.int64) + 1) * 1073741824 * (n - 1)
    tl.store(out + at[:, None] * 2 + at[None, :], (wrapped < 0)[:, None] + 2 * (1 - wide < 0)[None, :])


@triton.jit
def methods_and_builtins(out, n):
    tl.store(out, tl.arange(0, 4).sum())
    tl.store(out + 1, min(n, 2) + max(n, 7))


@triton.jit
def small_dot(out, n):
    square = tl.full((8, 8), 1, tl.float16)
    tl.store(out, tl.sum(tl.dot(square, square)))


ON_A_GPU = {
    conjunction: [2, 1, 1, 2],
    runtime_loop_bound: [1, 2, 3, 0],
    loop_variable_truncates: [0, 0, -1, 0],
    float_argument: [1, 1, 0, 0],
    maximum_skips_nan: [5, 5, 9, 9],
    library_functions: [2, 3, 3, 3],
    index_arithmetic: [3, 3, 2, 2],
    methods_and_builtins: [6, 9, 0, 0],
}


@pytest.mark.parametrize("kernel", ON_A_GPU, ids=lambda kernel: kernel.fn.__name__)
def test_kernel(kernel):
    out = torch.zeros(4, device="cuda")
    kernel[lambda arguments: [arguments["n"] // 3]](out, 3)
    assert out.tolist() == ON_A_GPU[kernel]


def test_a_product_that_is_too_small_does_not_compile():
    with pytest.raises(triton.CompilationError):
        small_dot[(1,)](torch.zeros(4, device="cuda"), 3)
