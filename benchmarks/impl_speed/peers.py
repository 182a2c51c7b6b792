"""A suite that gives torch more ways to compete: compiled, with a dense product, and with FlexAttention."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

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


for _op in ("rms_norm", "layer_norm", "group_norm", "inplace_abn"):
    binding.op(_op)(compilable(torch_binding.binding.calls[_op]))


@binding.op("matmul")
def dense_product(
    x: Tensor, x_layout: Tensor, y: Tensor, y_layout: Tensor, layout: Tensor, block: int
) -> Call:
    """Its operands are dense already, and its result stays so: this is for timing only."""
    torch.set_float32_matmul_precision("high")
    left, right = unpack(x, x_layout, block), unpack(y, y_layout, block)
    return lambda: left @ right


@binding.op("flash_attention")
def flex_attention(q: Tensor, k: Tensor, v: Tensor, pattern: Tensor, block: int, **_: Any) -> Call:
    """Autotuned, with its mask prepared. This is for timing only.

    The blocks are viewed as dense tensors, which shuffles a head of several blocks but copies nothing.
    """
    from torch.nn.attention.flex_attention import BlockMask

    heads, queries, keys = pattern.shape
    counts = pattern.sum(dim=2, dtype=torch.int32)[None]
    indices = pattern.int().argsort(dim=2, descending=True, stable=True).int()[None]
    # Every block is declared full, which spares FlexAttention the mask inside it.
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(indices), counts, indices, BLOCK_SIZE=block
    )
    q = q.view(1, heads, queries * block, -1)
    k = k.view(1, heads, keys * block, -1)
    v = v.view(1, heads, keys * block, -1)
    attend = _compiled_flex_attention()

    def call() -> Tensor:
        # The sampler counts operators in one uncompiled call, in which FlexAttention would store every score.
        if is_in_torch_dispatch_mode():
            return q
        return attend(q, k, v, block_mask=mask)

    return call


@functools.cache
def _compiled_flex_attention() -> Callable[..., Tensor]:
    """Shared by all workloads, since the density of the mask is no part of the compiled code."""
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    config.donated_buffer = False  # As in `compiled`.
    return torch.compile(flex_attention, mode="max-autotune-no-cudagraphs", dynamic=False)
