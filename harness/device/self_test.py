"""A few seconds of work that show whether the device runs on a version of a library that it has not seen.

Run as a module, in a process of its own. Its argument is where the card is compiled; with none, kernels take
the host's tensors. It exits with a traceback if the device gives a wrong answer, and with status 3 if this
machine cannot compile it. `harness.targets.toolchain` decides when to run it.
"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

from harness.device import cards, installing
from harness.device.backend.library import FreshMemory
from harness.device.faults import DeviceFault, DeviceUnavailable, FaultKind
from harness.device.ptx.launch import CudaMonitor
from harness.device.triton import driver
from harness.device.triton.kernel import TritonMonitor


class _Faults(TritonMonitor, CudaMonitor):
    def __init__(self) -> None:
        self.kinds: list[FaultKind] = []

    def fault(self, fault: DeviceFault) -> None:
        self.kinds.append(fault.kind)


@triton.autotune([triton.Config({"SIDE": side}) for side in (16, 32)], key=[], reset_to_zero=["sums"])
@triton.jit
def _row_sums_of_squares(x: tl.tensor, sums: tl.tensor, size: int, count: int, SIDE: tl.constexpr) -> None:
    """Has one of each common thing: a loop, a masked load, a product, a reduction and an atomic."""
    at = tl.arange(0, SIDE)
    inside = (at[:, None] < size) & (at[None, :] < size)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        matrix = tl.load(x + (index * size + at[:, None]) * size + at[None, :], inside, other=0.0)
        total = tl.dot(matrix, matrix, total)
    tl.atomic_add(sums + at, tl.sum(total, 1), at < size)


@triton.jit
def _clear_eight(x: tl.tensor) -> None:
    tl.store(x + tl.arange(0, 8), 0.0)


def _check_triton(faults: _Faults, device: str) -> None:
    x = (torch.arange(300.0) % 7).reshape(3, 10, 10)  # Small integers, so that every sum is exact.
    sums = torch.zeros(10, device=device)
    _row_sums_of_squares[(2,)](x.to(device), sums, 10, 3)
    _require(torch.equal(sums.cpu(), (x @ x).sum((0, 2))), "a kernel gave a wrong result")
    _require(not faults.kinds, "a correct kernel was reported as faulty")
    _clear_eight[(1,)](torch.zeros(7, device=device))
    _require(faults.kinds == [FaultKind.STRAY_WRITE], "a write out of bounds went unnoticed")


def _check_torch() -> None:
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 3)
    x = torch.randn(2, 4)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    layer.cuda()
    layer(x.pin_memory().cuda(non_blocking=True)).square().sum().backward()
    torch.cuda.synchronize()
    gradient = layer.weight.grad
    _require(gradient is not None and torch.allclose(gradient.cpu(), expected), "a gradient was wrong")
    with torch.autocast("cuda"):
        _require(layer(x.cuda()).dtype == torch.float16, "autocast had no effect")
    state = torch.cuda.get_rng_state()
    drawn = torch.rand(8, device="cuda")
    torch.cuda.set_rng_state(state)
    _require(torch.equal(drawn, torch.rand(8, device="cuda")), "the generator could not be rewound")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def main(cache: str = "") -> None:
    card = cards.CARDS[cards.DEFAULT]
    faults = _Faults()
    if cache:
        try:
            installing.install(card, faults, Path(cache)).set_fresh(FreshMemory.TRACEABLE_NANS)
        except DeviceUnavailable as error:
            print(error)
            sys.exit(3)
        _check_torch()
    driver.install(card, faults)
    _check_triton(faults, "cuda" if cache else "cpu")


if __name__ == "__main__":
    main(*sys.argv[1:])
