"""`with_options` fits one call to the signatures of many releases."""

import pytest
import torch

from harness import Unsupported
from suites.calling import with_options


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, factor=2, power=1, unused=None):
        return factor * x**power + (bias or 0)


def scale(x, factor=2):
    return factor * x


def test_an_autograd_function_gets_options_by_position():
    assert with_options(Scale, torch.tensor(3), power=2, bias=None)() == 18
    assert with_options(Scale, torch.tensor(3), 1, factor=5)() == 16
    with pytest.raises(TypeError, match="needs the argument `bias`"):
        with_options(Scale, torch.tensor(3), power=2)


@pytest.mark.parametrize("function", [scale, Scale, torch.nn.ReLU])
def test_an_option_that_the_release_lacks_is_unsupported(function):
    with pytest.raises(Unsupported, match="no option `softcap`"):
        with_options(function, softcap=30.0)


def test_none_is_passed_only_where_there_is_such_an_option():
    assert with_options(scale, 3, softcap=None)() == 6
    assert with_options(lambda limit=1: limit, limit=None)() is None
    assert with_options(lambda **options: options, limit=None, factor=2)() == {"factor": 2}
