"""Times two CUDA kernels on the emulator, with every check on, beside the same kernels in Triton.

    harness run benchmarks/device_speed/cuda_kernels.py

Exits with 1 if one takes over five times as long, or over 1 GB above its tensors.
"""

import functools
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch.utils.cpp_extension import load_inline

ROWS, WIDTH = 2048, 1024
_MOST_RATIO = 5
_MOST_MEGABYTES = 1000
_SOURCE = r"""
__global__ void gated_kernel(const float* x, const float* gate, float* y, int count) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) y[at] = x[at] * gate[at] / (1 + expf(-gate[at]));
}

__device__ float block_sum(float value, float* parts) {
  for (int apart = 16; apart; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) value += parts[warp];
  return value;
}

__global__ void layer_norm_kernel(const float* x, const float* weight, float* y, int width) {
  __shared__ float parts[32];
  x += blockIdx.x * width, y += blockIdx.x * width;
  float sum = 0, squares = 0;
  for (int at = threadIdx.x; at < width; at += blockDim.x) sum += x[at];
  const float mean = block_sum(sum, parts) / width;
  for (int at = threadIdx.x; at < width; at += blockDim.x) squares += (x[at] - mean) * (x[at] - mean);
  const float scale = rsqrtf(block_sum(squares, parts) / width + 1e-5f);
  for (int at = threadIdx.x; at < width; at += blockDim.x) y[at] = (x[at] - mean) * scale * weight[at];
}

#define F(t) (t).data_ptr<float>()
void gated(at::Tensor x, at::Tensor gate, at::Tensor y) {
  gated_kernel<<<(x.numel() + 255) / 256, 256>>>(F(x), F(gate), F(y), x.numel());
}
void layer_norm(at::Tensor x, at::Tensor weight, at::Tensor y) {
  layer_norm_kernel<<<x.size(0), 128>>>(F(x), F(weight), F(y), x.size(1));
}
"""


@triton.jit
def gated(x: tl.tensor, gate: tl.tensor, y: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count, 0.0)
    tl.store(y + at, tl.load(x + at, at < count, 0.0) * g / (1 + tl.exp(-g)), at < count)


@triton.jit
def layer_norm(x: tl.tensor, weight: tl.tensor, y: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """In the CUDA kernel's three passes. Each loop takes `BLOCK` elements at a time."""
    x += tl.program_id(0) * width
    y += tl.program_id(0) * width
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < width, 0.0)
    mean = tl.sum(sums) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        centred = tl.where(at < width, tl.load(x + at, at < width, 0.0) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares) / width + 1e-5)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        scaled = (tl.load(x + at, at < width, 0.0) - mean) * scale
        tl.store(y + at, scaled * tl.load(weight + at, at < width, 0.0), at < width)


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1000


def measured(call: Callable[[], object]) -> tuple[float, float]:
    """The least processor time of several calls, and the most memory that one added."""
    call()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _megabytes("VmRSS")
    times = []
    for _ in range(7):
        started = time.process_time()
        call()
        times.append(time.process_time() - started)
    return min(times), _megabytes("VmHWM") - before


def main() -> int:
    torch.set_num_threads(1)
    declarations = "".join(
        f"void {name}(at::Tensor, at::Tensor, at::Tensor);" for name in ("gated", "layer_norm")
    )
    extension: Any = load_inline("speed", declarations, _SOURCE, functions=["gated", "layer_norm"])
    x = torch.randn(ROWS, WIDTH, device="cuda")
    kernels = {
        "elementwise": (extension.gated, gated, torch.randn_like(x), x.numel()),
        "layer norm": (extension.layer_norm, layer_norm, torch.randn(WIDTH, device="cuda"), WIDTH),
    }
    print("| kernel | CUDA | Triton | ratio | CUDA's memory |", "| --- " * 5 + "|", sep="\n")
    is_met = True
    for name, (in_cuda, in_triton, other, size) in kernels.items():
        results = torch.empty_like(x), torch.empty_like(x)
        own, megabytes = measured(functools.partial(in_cuda, x, other, results[0]))
        peer, _ = measured(functools.partial(in_triton[(ROWS,)], x, other, results[1], size, WIDTH))
        torch.testing.assert_close(*results)
        print(
            f"| {name} | {own * 1e3:.0f} ms | {peer * 1e3:.0f} ms | {own / peer:.1f} | {megabytes:.0f} MB |"
        )
        is_met &= own <= _MOST_RATIO * peer and megabytes <= _MOST_MEGABYTES
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
