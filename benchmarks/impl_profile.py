"""Where the time goes in the ops that `benchmarks.impl_speed` finds closest to their goals. It needs a GPU.

    python -m benchmarks.impl_profile

It judges nothing.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from harness.worker.gpu import DeviceClock, ceilings, evict_cache
from impl import blocksparse, norms

Call = Callable[[], Any]
DEVICE = "cuda"


def half_full(shape: tuple[int, int, int], block: int) -> blocksparse.Layout:
    return blocksparse.Layout(torch.rand(shape, device=DEVICE) < 0.5, block)


def wall_time(call: Call, loops: int) -> float:
    def once() -> float:
        evict_cache()
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(loops):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / loops

    return statistics.median(once() for _ in range(101))


def kernel_times(call: Call) -> list[float]:
    """The seconds of each launch, in their order, from a cold L2."""
    call()
    clock = DeviceClock()
    for _ in range(21):
        clock.run(call)
    return [statistics.median(each) for each in zip(*clock.stop(), strict=True)]


def small_split() -> Iterator[str]:
    from impl.blocksparse.kernels import flow

    layout = half_full((2, 2, 4), 32)
    x = torch.randn(layout.blocks_shape, device=DEVICE)
    route, out = blocksparse.Route.of(torch.arange(len(x), device=DEVICE), len(x)), torch.empty_like(x)
    arguments = (x, *x.stride(), route.starts, route.members, out)
    calls: dict[str, Call] = {
        "split": partial(blocksparse.split, x, layout, 2),
        "its Triton launch alone": partial(flow.fan_out_kernel[(len(x),)], *arguments, BLOCK=32, TILE=32),
        "Tensor.clone": x.clone,
    }
    yield "A small split: wall time of one call, and of each in a loop of 200"
    for name, call in calls.items():
        yield f"  {name:26}{wall_time(call, 1) * 1e6:6.1f} us{wall_time(call, 200) * 1e6:8.1f} us"


def product(rate: float) -> Iterator[str]:
    from impl.blocksparse.kernels import product as kernels

    x_layout, y_layout, layout = (half_full((16, 64, 64), 64) for _ in range(3))
    x, y = (torch.randn(each.blocks_shape, device=DEVICE).bfloat16() for each in (x_layout, y_layout))
    terms = int((x_layout.mask.float() @ y_layout.mask.float())[layout.mask].sum())
    loaded = terms * 2 * x[0].nbytes
    call = partial(blocksparse.matmul, x, x_layout, y, y_layout, layout)
    yield f"matmul, bfloat16, half full: the tensor cores' floor is {terms * 2 * 64**3 / rate * 1e6:.0f} us"
    yield f"  it loads {loaded / 1e9:.1f} GB, or each operand {loaded / (x.nbytes + y.nbytes):.0f} times"
    for stages in range(kernels.STAGES - 2, kernels.STAGES + 5, 2):
        with mock.patch.object(kernels, "STAGES", stages):
            seconds = sum(kernel_times(call))
        yield f"  {stages} stages: {seconds * 1e6:.0f} us, {loaded / seconds / 1e12:.1f} TB/s"


def attention(rate: float) -> Iterator[str]:
    yield "flash_attention, bfloat16, a quarter full: each launch, and its share of the tensor cores' rate"
    for head in (64, 128):
        yield f"  heads of {head}: {attention_step(head, rate)}"


def attention_step(head: int, rate: float) -> str:
    pattern = blocksparse.Layout(torch.rand(16, 128, 128, device=DEVICE) < 0.25, 64)
    layout = blocksparse.Layout(torch.ones(16, 128, head // 64, device=DEVICE), 64)
    q, k, v, gradient = (
        torch.randn(layout.blocks_shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
        for _ in range(4)
    )

    def step() -> None:
        out = blocksparse.flash_attention(q, layout, k, layout, v, layout, pattern)
        torch.autograd.grad(out, (q, k, v), gradient)

    product_seconds = pattern.count * 2 * 64 * 64 * head / rate
    products = {"forward": 2, "dq": 3, "dk and dv": 4}
    return ", ".join(
        f"{name} {seconds * 1e6:.0f} us ({count * product_seconds / seconds:.0%})"
        for (name, count), seconds in zip(products.items(), kernel_times(step), strict=True)
    )


def training_step(norm: Callable[..., Tensor], x: Tensor, affine: torch.dtype, bandwidth: float) -> str:
    weight, bias = (x.new_ones(x.shape[1], dtype=affine, requires_grad=True) for _ in range(2))
    given = x.requires_grad_().clone()  # An op in place may not be given a leaf.
    y = norm(given, weight, bias)
    gradient = torch.randn_like(y)
    backward = kernel_times(lambda: torch.autograd.grad(y, (x, weight, bias), gradient, retain_graph=True))
    forward = kernel_times(lambda: norm(given.detach(), weight, bias))
    shown = [" + ".join(f"{seconds * 1e6:.1f}" for seconds in each) for each in (forward, backward)]
    return f"forward {shown[0]}, backward {shown[1]}; a pass at the floor is {x.nbytes / bandwidth * 1e6:.1f}"


def norm_launches(bandwidth: float) -> Iterator[str]:
    yield "Norms: microseconds of each launch"
    for width in (5121, 8192, 10001, 10241, 12288, 12304, 16383, 16384):
        x = torch.randn(2**27 // width, width, device=DEVICE, dtype=torch.bfloat16)
        yield f"  layer_norm, width {width}: {training_step(norms.layer_norm, x, x.dtype, bandwidth)}"
    for dtype in ("float32", "float16"):
        for channels, side in ((256, 56), (512, 28), (1024, 14)):
            x = torch.randn(64, channels, side, side, device=DEVICE, dtype=getattr(torch, dtype))
            step = training_step(norms.inplace_abn, x, torch.float32, bandwidth)
            yield f"  inplace_abn, {dtype}, {channels} x {side} x {side}: {step}"


def main() -> int:
    if not torch.cuda.is_available():
        print("This profile needs a GPU, and torch sees none.", file=sys.stderr)
        return 2
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    torch.manual_seed(0)
    rates = ceilings()
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}, {rates['bytes'] / 1e12:.2f} TB/s")
    # The profiler slows every later launch in its process, so wall times come first.
    sections = [small_split(), product(rates["bfloat16"]), attention(rates["bfloat16"])]
    for section in (*sections, norm_launches(rates["bytes"])):
        print("", *section, sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
