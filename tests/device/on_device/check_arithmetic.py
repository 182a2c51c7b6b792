"""The device rounds as an H200 did. `python -m benchmarks.agreement.arithmetic` makes the file."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.agreement import arithmetic, operations, twin

RECORDED = np.load(Path(__file__).parents[2] / "fixtures/gpu-arithmetic.npz")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return operations.kernels(
        tmp_path_factory.mktemp("kernels"), [*arithmetic.EXACT, *arithmetic.WITHIN_ROUNDING]
    )


def both(kernels, operation):
    ours = operations.result(kernels, operation, "cuda")
    return ours, torch.from_numpy(RECORDED[operation.name]).view(ours.dtype)


@pytest.mark.parametrize("operation", arithmetic.EXACT, ids=lambda each: each.name)
def test_the_same_bits(kernels, operation):
    assert twin.difference(*both(kernels, operation), 0) == ""


@pytest.mark.parametrize("operation", arithmetic.WITHIN_ROUNDING, ids=lambda each: each.name)
def test_the_same_within_rounding(kernels, operation):
    ours, theirs = both(kernels, operation)
    assert twin.difference(ours, theirs, torch.finfo(ours.dtype).eps) == ""
