"""One small kernel for each repair of the interpreter. Prints what each gives, on a GPU if there is one."""

import json
import sys

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

DEVICE = sys.argv[1]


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


def outcome(kernel):
    out = torch.zeros(4, device=DEVICE)
    try:
        # Arithmetic on the arguments, and a list: the stock interpreter takes neither.
        kernel[lambda arguments: [arguments["n"] // 3]](out, 3)
    except Exception:
        return "refused"
    return out.tolist()


if __name__ == "__main__":
    if DEVICE == "cpu":
        from harness.worker.interpreter import launch

        launch.install()
    kernels = {name: value for name, value in globals().items() if isinstance(value, triton.JITFunction)}
    print(json.dumps({name: outcome(kernel) for name, kernel in kernels.items()}))
