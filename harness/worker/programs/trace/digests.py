"""Sums a tensor up in a few numbers that depend on every one of its elements.

The projections are a count sketch: each element goes to one of 32 sums, with a fixed random sign. That keeps
the distance between two tensors to about 12%, and holds a tensor of up to 32 elements exactly.
"""

import functools
import math
import os
import random
import re

import numpy
import torch

from harness.worker.trace_file import Digest

PROJECTIONS = 32
_PERIOD = PROJECTIONS * 8191
"""The signs repeat after this many elements. It is no power of two, so that it does not line up with rows."""
_CHUNK = 16 * _PERIOD
_PACKED = re.compile(r"_x2$|bits|int[1-7]$")
_LARGEST = 1e140
"""Sums of squares stay finite."""


def digest_of(tensor: torch.Tensor) -> Digest:
    """To be called with torch's modes and autograd out of the way."""
    values = real_values(tensor)
    count = values.numel()
    if count <= _PERIOD:  # One call to numpy costs a fraction of one to torch, or of a launch on a GPU.
        non_finite, squares, sums = _summed(values.to("cpu", torch.float64).numpy().ravel())
    else:
        non_finite, squares, sums = _summed_in_chunks(values.reshape(-1))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Digest(tuple(tensor.shape), dtype, non_finite, math.sqrt(squares), tuple(sums[:count].tolist()))


def _summed(values: numpy.ndarray) -> tuple[int, float, numpy.ndarray]:
    """How many are not finite, and the sum of the others' squares and their projections."""
    non_finite = 0
    if not numpy.abs(values).max(initial=0) <= _LARGEST:
        non_finite = values.size - int(numpy.isfinite(values).sum())
        values = numpy.nan_to_num(values, nan=0, posinf=0, neginf=0).clip(-_LARGEST, _LARGEST)
    signed = numpy.zeros(values.size + -values.size % PROJECTIONS)
    numpy.multiply(values, _signs()[: values.size], out=signed[: values.size])
    sums = signed.reshape(-1, PROJECTIONS).sum(0)
    return non_finite, float(numpy.square(signed, out=signed).sum()), sums


def _summed_in_chunks(values: torch.Tensor) -> tuple[int, float, numpy.ndarray]:
    """Where the tensor is, each chunk is folded into one period."""
    values = values if _has_real_gpu() else values.cpu()
    folded = values.new_zeros(_PERIOD, dtype=torch.float64)
    squares = 0.0
    non_finite = 0
    chance = random.Random(0)
    for chunk in values.split(_CHUNK):
        non_finite += chunk.numel() - int(chunk.double().isfinite().sum())
        finite = chunk.double().nan_to_num(0.0, 0.0, 0.0).clamp_(-_LARGEST, _LARGEST)
        squares += float(finite.square().sum())
        for period in finite.split(_PERIOD):
            # No two weights are equal, so that two periods cannot change places unseen.
            folded[: len(period)].add_(period, alpha=chance.choice((-1, 1)) * chance.uniform(0.8, 1.2))
    return non_finite, squares, _summed(folded.cpu().numpy())[2]


def real_values(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, and with a dtype that converts to float64."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(torch.uint8) if _PACKED.search(str(tensor.dtype)) else tensor


@functools.cache
def _signs() -> numpy.ndarray:
    """From Python's generator, which gives the same under any numpy."""
    bits = numpy.frombuffer(random.Random(0).randbytes(_PERIOD), numpy.uint8) % 2
    bits[:PROJECTIONS] = 1  # So that a small tensor's projections are its values.
    return 2.0 * bits - 1


def _has_real_gpu() -> bool:
    """A worker on the emulator has every GPU hidden."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""
