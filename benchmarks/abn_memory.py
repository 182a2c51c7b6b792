"""How much activation memory a stack of convolutions keeps for its backward pass, with and without ABN.

    python -m benchmarks.abn_memory [--device cpu] [--dtype float16] [--depth 16]

Exits with 1 if In-Place ABN keeps more than 55% of what BatchNorm and leaky ReLU keep.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from impl.norms import InPlaceABN

TARGET = 0.55
Norm = Callable[[int], nn.Module]


@dataclass(frozen=True)
class Usage:
    saved: int
    """Bytes that autograd holds after the forward pass, apart from the input and the model's state."""
    allocated: int | None
    """By how many bytes the forward pass grew the GPU's allocations."""
    peak: int | None
    """The most that they grew during forward and backward, cuDNN's workspace included."""


def batch_norm_and_leaky_relu(channels: int) -> nn.Module:
    """The activation is in place, which is the least memory that torch's own layers can do with."""
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.01, inplace=True))


def stack(norm: Norm, depth: int, channels: int) -> nn.Module:
    layers = [(nn.Conv2d(channels, channels, 3, padding=1, bias=False), norm(channels)) for _ in range(depth)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def measure(model: nn.Module, x: Tensor) -> Usage:
    model(x).sum().backward()  # Kernels compile, and the parameters get their gradients' memory.
    given = {tensor.untyped_storage().data_ptr() for tensor in (x, *model.state_dict().values())}
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats(x.device)
    before = torch.cuda.memory_allocated(x.device) if x.is_cuda else 0
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = model(x)
    allocated = torch.cuda.memory_allocated(x.device) - before if x.is_cuda else None
    y.sum().backward()
    peak = torch.cuda.max_memory_allocated(x.device) - before if x.is_cuda else None
    return Usage(sum(size for address, size in storages.items() if address not in given), allocated, peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--depth", type=int, default=16, help="convolutions in the stack")
    options = parser.parse_args()
    if options.depth < 1:
        parser.error("--depth must be 1 or more")
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    shape = (32, 128, 56, 56) if device.type == "cuda" else (4, 32, 28, 28)
    x = torch.randn(shape, device=device, dtype=dtype)
    plain, ours = (
        measure(stack(norm, options.depth, shape[1]).to(device, dtype), x)
        for norm in (batch_norm_and_leaky_relu, InPlaceABN)
    )

    where = torch.cuda.get_device_name(device) if x.is_cuda else "the CPU"
    print(f"{options.depth} convolutions on {' x '.join(map(str, shape))}, {options.dtype}, on {where}")
    print(f"{'MiB':<26}{'BatchNorm + leaky ReLU':>22}{'In-Place ABN':>14}{'ratio':>8}")
    for title, theirs, own in [
        ("saved for backward", plain.saved, ours.saved),
        ("allocated after forward", plain.allocated, ours.allocated),
        ("peak of a training step", plain.peak, ours.peak),
    ]:
        if theirs is not None and own is not None:
            print(f"{title:<26}{theirs / 2**20:>22.1f}{own / 2**20:>14.1f}{own / theirs:>8.1%}")
    return int(ours.saved > TARGET * plain.saved)


if __name__ == "__main__":
    sys.exit(main())
