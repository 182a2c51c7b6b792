"""A kernel that needs more shared or tensor memory than the card has is refused, and only such a kernel."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from harness.device.cards import CARDS
from harness.device.triton import shared_memory
from harness.device.triton.kernel import TritonDevice, TritonMonitor


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device="cuda")


@triton.jit
def column_sums(x, y, rows, WIDTH: tl.constexpr, STAGES: tl.constexpr):
    total = tl.zeros([WIDTH], tl.float32)
    for row in tl.range(rows, num_stages=STAGES):
        total += tl.load(x + WIDTH * row + tl.arange(0, WIDTH))
    tl.store(y + tl.arange(0, WIDTH), total)


@triton.jit
def look_up(table, y, SIZE: tl.constexpr):
    wanted = y + tl.arange(0, 64)
    tl.store(wanted, tl.gather(tl.load(table + tl.arange(0, SIZE)), tl.load(wanted).to(tl.int32), 0))


@triton.jit
def transposing_copy(x, y, ROWS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, 256)[None, :]
    tl.store(y + columns * ROWS + rows, tl.load(x + rows * 256 + columns))


@triton.jit
def product(x, y, turns, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr = None):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros([M, N], tl.float32)
    for turn in tl.range(turns, num_stages=STAGES):
        left = tl.load(x + 16 * turn + rows * K + inner[None, :])
        right = tl.load(x + 32 * turn + inner[:, None] * N + columns)
        total = tl.dot(left, right, total)
    tl.store(y + rows * N + columns, total)


def halves():
    return ones(2**16, torch.float16)


# Each takes one number, and is given a value that fits an H100 and one that does not.
LAUNCHES = {
    "stages of a loop": (lambda y, n: column_sums[(1,)](ones(2**16), y, 2, 2**15, n, num_warps=16), 2, 4),
    "a gather's source": (lambda y, n: look_up[(1,)](ones(n), y, n, num_warps=16), 2**15, 2**16),
    "a change of layout": (lambda y, n: transposing_copy[(1,)](ones(2**16), y, n, num_warps=16), 128, 256),
    "stages of a launch": (lambda y, n: product[(1,)](halves(), y, 2, 128, 128, 128, num_stages=n), 3, 5),
    "stages of a product": (lambda y, n: product[(1,)](halves(), y, 2, 128, 128, 128, n, num_stages=2), 3, 5),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_shared_memory_is_limited(name):
    launch, fitting, excessive = LAUNCHES[name]
    y = ones(2**16) - 1
    with pytest.raises(OutOfResources, match="shared memory") as refused:
        launch(y, excessive)
    assert refused.value.required > refused.value.limit == 227 * 1024
    assert not y.any()
    launch(y, fitting)
    assert y.any()


def test_ordinary_kernels_do_not_ask_the_compiler(monkeypatch):
    monkeypatch.setattr(shared_memory, "needed", lambda *_: pytest.fail("the compiler was asked"))
    y = ones(2**16)
    launched = [
        column_sums[(1,)](ones(2**17), y, 2, 2**16, None),
        look_up[(1,)](ones(1024), y * 0, 1024),
        transposing_copy[(1,)](ones(2**14), y, 64),
        product[(1,)](halves(), y, 2, 128, 128, 64),
    ]
    assert not any("for_gpu" in vars(kernel) for kernel in launched)


def test_autotuning_passes_over_what_does_not_fit():
    configs = [triton.Config({"STAGES": stages}, num_warps=16) for stages in (5, 4, 2)]
    tuned = triton.autotune(configs, key=[])(column_sums)
    tuned[(1,)](ones(2**16), ones(2**15), 2, 2**15)
    assert tuned.best_config.kwargs == {"STAGES": 2}


@triton.jit
def two_products(x, y, turns, SIDE: tl.constexpr):
    side, inner = tl.arange(0, SIDE), tl.arange(0, 16)
    first = tl.zeros([SIDE, SIDE], tl.float32)
    second = tl.zeros([SIDE, SIDE], tl.float32)
    for turn in range(turns):
        left = x + 16 * turn + side[:, None] * 16 + inner[None, :]
        right = tl.load(x + 32 * turn + inner[:, None] * SIDE + side[None, :])
        first = tl.dot(tl.load(left), right, first)
        second = tl.dot(tl.load(left + 64), right, second)
    tl.store(y + side[:, None] * SIDE + side[None, :], first * second)


def on_a_b200(side):
    source = two_products.warmup(halves(), ones(16), 2, side, grid=(1,)).src
    options = {"num_warps": 8, "num_stages": 1}
    return TritonDevice(CARDS["sm_100"], TritonMonitor()).compile(source, GPUTarget("cuda", 100, 32), options)


def test_tensor_memory_is_limited():
    with pytest.raises(OutOfResources, match="tensor memory") as refused:
        on_a_b200(256)._init_handles()
    assert refused.value.required > refused.value.limit == 512
    on_a_b200(128)._init_handles()


def test_tensor_memory_is_the_whole_compilers_figure():
    kernel = on_a_b200(128)
    assert kernel.needs == (kernel.metadata.shared, kernel.metadata.tmem_size)
    assert kernel.needs.tensor_columns > 0
