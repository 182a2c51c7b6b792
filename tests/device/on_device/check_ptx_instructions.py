"""Each PTX instruction against what an H200 gave, as `python -m benchmarks.cuda_agreement --record` saves it."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.cuda_agreement.instructions import KERNELS
from benchmarks.cuda_agreement.launching import results_of


@pytest.fixture(scope="module")
def on_the_card():
    with np.load(Path(__file__).parents[2] / "fixtures/gpu-instructions.npz") as saved:
        assert list(saved["names"]) == [each.name for each in KERNELS], "record the card's results again"
        ends = np.cumsum([len(each.results) for each in KERNELS])
        return dict(zip(KERNELS, np.split(saved["results"], ends[:-1]), strict=True))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda each: each.name[-60:])
def test_an_instruction_gives_what_the_card_gave(kernel, on_the_card):
    assert kernel.difference(results_of(kernel), on_the_card[kernel]) == ""
