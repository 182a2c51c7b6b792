"""Each operation of the IR gives what a GPU gave. `python -m benchmarks.agreement --record` makes the file."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.agreement import operations, twin
from tests.support.triton_features import skip_without_block_pointers

RECORDED = np.load(Path(__file__).parents[2] / "fixtures/gpu-results.npz")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return operations.kernels(tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize("operation", operations.OPERATIONS, ids=lambda each: each.name)
def test_operation(kernels, operation):
    skip_without_block_pointers(operation.statements)
    ours = operations.result(kernels, operation, "cuda")
    theirs = torch.from_numpy(RECORDED[operation.name]).view(ours.dtype)
    assert twin.difference(ours, theirs, float(RECORDED[f"{operation.name}.epsilon"])) == ""


def test_the_comparison_sees_one_bit_and_a_small_element():
    values = torch.tensor([1.0, 2.0, 3.0, 1e-3])
    assert twin.difference(values, values.nextafter(2 * values), 0)
    assert twin.difference(values, values * torch.tensor([1, 1, 1, 1.1]), 2.0**-23)
