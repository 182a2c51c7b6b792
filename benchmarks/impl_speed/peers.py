"""A suite that gives torch two more ways to compete: compiled, and with a dense product."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness import Binding
from suites.blocksparse.dense import unpack
from suites.norms import torch_binding

Call = Callable[[], Any]

binding = Binding("torch", module="torch")
_compiling: list[bool] = []


@binding.form("compiled", cpu_only=False)
@contextmanager
def compiled() -> Iterator[None]:
    from torch._functorch import config

    torch.compiler.reset()  # Or a second shape would get slower, dynamic code.
    _compiling.append(True)
    # A backward pass is timed many times over, and so must leave what was saved for it alone.
    with config.patch(donated_buffer=False):
        yield
    _compiling.pop()


def compilable(set_up: Callable[..., Call]) -> Callable[..., Call]:
    return lambda **args: torch.compile(set_up(**args), fullgraph=True) if _compiling else set_up(**args)


for _op in ("rms_norm", "layer_norm", "inplace_abn"):
    binding.op(_op)(compilable(torch_binding.binding.calls[_op]))


@binding.op("matmul")
def dense_product(
    x: Tensor, x_layout: Tensor, y: Tensor, y_layout: Tensor, layout: Tensor, block: int
) -> Call:
    """Its operands are dense already, and its result stays so: this is for timing only."""
    torch.set_float32_matmul_precision("high")
    left, right = unpack(x, x_layout, block), unpack(y, y_layout, block)
    return lambda: left @ right
