"""How cut-cross-entropy spells its one op."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from harness import Binding, lookup

from ..calling import Call, with_options

binding = Binding("cut-cross-entropy", module="cut_cross_entropy")

IMPLEMENTATION: dict[str, str] = {}


@binding.form("torch.compile implementation", cpu_only=False)
def compiled() -> AbstractContextManager[Any]:
    return patch.dict(IMPLEMENTATION, impl="torch_compile")


@binding.op("losses.linear_cross_entropy")
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    filter_gradients: bool = True,
    functional: bool = False,
    **options: Any,
) -> Call:
    options |= IMPLEMENTATION
    if not filter_gradients:
        options["filter_eps"] = None
    if functional or "bias" in options:
        run = with_options(lookup("cut_cross_entropy.linear_cross_entropy"), x, weight, target, **options)
        return lambda: {"loss": run()}
    layer = with_options(lookup("cut_cross_entropy.LinearCrossEntropy"), **options)()
    return lambda: {"loss": layer(x, weight, target)}
