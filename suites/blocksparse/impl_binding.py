"""How `impl` spells the ops. Layouts are prepared in the set-up, as its users would do once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

from .dense import lone_elements, unpack

Call = Callable[[], Any]

binding = Binding("impl", module="impl")


@binding.form("Triton kernels")
def triton_kernels() -> AbstractContextManager[None]:
    if not lookup("impl.dispatch.has_triton")():
        raise Unsupported("Triton is not installed")
    return lookup("impl.dispatch.forced")("triton")


def prepare(mask: Tensor | None, block: int) -> Any:
    return None if mask is None else lookup("impl.blocksparse.Layout")(mask, block)


def call(name: str, *arguments: Any, **options: Any) -> Call:
    function = lookup(f"impl.blocksparse.{name}")
    return lambda: function(*arguments, **options)


def call_with_layout(name: str, *arguments: Any) -> Call:
    """For an op that returns blocks and a layout. The oracles give the layout as its mask."""
    function = lookup(f"impl.blocksparse.{name}")

    def run() -> tuple[Tensor, Tensor]:
        blocks, layout = function(*arguments)
        return blocks, layout.mask

    return run


def call_builder(name: str, *arguments: Any) -> Call:
    function = lookup(f"impl.blocksparse.{name}")
    return lambda: function(*arguments).mask


@binding.op("stride")
def stride(x: Tensor) -> Call:
    function = lookup("impl.strides.strides")
    return lambda: function(x)


@binding.op("to_sparse")
def to_sparse(x: Tensor, layout: Tensor, block: int) -> Call:
    return call("to_sparse", x, prepare(layout, block))


@binding.op("to_dense")
def to_dense(x: Tensor, layout: Tensor, block: int, fill: float = 0.0) -> Call:
    return call("to_dense", x, prepare(layout, block), fill)


def repeating(
    name: str, x: Tensor, layout: Tensor, block: int, repeats: Any, keep: Tensor | None, caching: str
) -> Call:
    def set_up() -> Call:
        return call_with_layout(name, x, prepare(layout, block), repeats, prepare(keep, block))

    if caching == "off":
        return lambda: set_up()()
    prepared = set_up()
    if caching == "reused":
        prepared()
    return prepared


@binding.op("repeat")
def repeat(
    x: Tensor,
    layout: Tensor,
    block: int,
    repeats: Sequence[int],
    keep: Tensor | None = None,
    caching: str = "",
) -> Call:
    return repeating("repeat", x, layout, block, repeats, keep, caching)


@binding.op("repeat_interleave")
def repeat_interleave(
    x: Tensor, layout: Tensor, block: int, repeats: int, keep: Tensor | None = None, caching: str = ""
) -> Call:
    return repeating("repeat_interleave", x, layout, block, repeats, keep, caching)


@binding.op("split")
def split(x: Tensor, layout: Tensor, block: int, partitions: int, dim: int) -> Call:
    return call_with_layout("split", x, prepare(layout, block), partitions, dim)


@binding.op("merge")
def merge(x: Tensor, layout: Tensor, block: int, partitions: int, dim: int) -> Call:
    return call_with_layout("merge", x, prepare(layout, block), partitions, dim)


@binding.op("transpose")
def transpose(x: Tensor, layout: Tensor, block: int) -> Call:
    return call_with_layout("transpose", x, prepare(layout, block))


@binding.op("flow_pull")
def flow_pull(x: Tensor, layout: Tensor, table: Tensor, block: int) -> Call:
    return call("flow_pull", x, lookup("impl.blocksparse.Route.of")(table[layout], len(x)))


@binding.op("flow_push")
def flow_push(x: Tensor, layout: Tensor, table: Tensor, block: int, count: int) -> Call:
    return call("flow_push", x, lookup("impl.blocksparse.Route.of")(table[layout], count))


@binding.op("adapt_layout")
def adapt_layout(x: Tensor, layout: Tensor, block: int, block_to: int, target: Tensor | None = None) -> Call:
    return call_with_layout("adapt_layout", x, prepare(layout, block), prepare(target, block_to) or block_to)


@binding.op("matmul")
def matmul(x: Tensor, x_layout: Tensor, y: Tensor, y_layout: Tensor, layout: Tensor, block: int) -> Call:
    return call("matmul", x, prepare(x_layout, block), y, prepare(y_layout, block), prepare(layout, block))


@binding.op("flash_attention")
@binding.op("grouped_attention")
def flash_attention(pattern: Tensor, block: int, causal: bool = False, **given: Any) -> Call:
    pairs = {
        name: (given[name], prepare(given[f"{name}_layout"], block))
        for name in ("q", "k", "v", "mask", "bias")
        if name in given
    }
    operands = [*pairs.pop("q"), *pairs.pop("k"), *pairs.pop("v"), prepare(pattern, block)]
    layout = prepare(given.get("layout"), block)
    return call("flash_attention", *operands, layout=layout, scale=given.get("scale"), causal=causal, **pairs)


@binding.op("softmax")
def softmax(x: Tensor, layout: Tensor, block: int, fused: bool = True) -> Call:
    return call("softmax", x, prepare(layout, block))


@binding.op("softmax_fused")
def softmax_fused(x: Tensor, layout: Tensor, block: int) -> Call:
    return call("softmax_fused", x, prepare(layout, block))


@binding.op("gather")
def gather(x: Tensor, layout: Tensor, dim: int, index: Tensor, index_layout: Tensor, block: int) -> Call:
    return call("gather", x, prepare(layout, block), dim, index, prepare(index_layout, block))


@binding.op("scatter")
def scatter(x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int) -> Call:
    return call("scatter", x, prepare(layout, block), dim, index, prepare(target, block))


@binding.op("scatter_reduce")
def scatter_reduce(x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int) -> Call:
    return call("scatter_reduce", x, prepare(layout, block), dim, index, prepare(target, block))


@binding.op("row_wise_sum")
def row_wise_sum(x: Tensor, layout: Tensor, block: int, slice_only: bool) -> Call:
    return call_with_layout("row_wise_sum", x, prepare(layout, block), slice_only)


@binding.op("row_wise_max")
def row_wise_max(x: Tensor, layout: Tensor, block: int, slice_only: bool) -> Call:
    return call_with_layout("row_wise_max", x, prepare(layout, block), slice_only)


@binding.op("row_wise_add")
def row_wise_add(x: Tensor, layout: Tensor, block: int, y: Tensor) -> Call:
    return call("row_wise_add", x, prepare(layout, block), y)


@binding.op("row_wise_sub")
def row_wise_sub(x: Tensor, layout: Tensor, block: int, y: Tensor) -> Call:
    return call("row_wise_sub", x, prepare(layout, block), y)


@binding.op("broadcast_add")
def broadcast_add(x: Tensor, y: Tensor, layout: Tensor, block: int) -> Call:
    return call("broadcast_add", x, y, prepare(layout, block))


@binding.op("broadcast_sub")
def broadcast_sub(x: Tensor, y: Tensor, layout: Tensor, block: int) -> Call:
    return call("broadcast_sub", x, y, prepare(layout, block))


@binding.op("exp")
def exp(x: Tensor, block: int) -> Call:
    return call("exp", x)


@binding.op("build_sparsity_layout")
def build_sparsity_layout(x: Tensor, layout: Tensor, block: int, lone: bool = False) -> Call:
    return call_builder(
        "build_sparsity_layout", unpack(lone_elements(x) if lone else x, layout, block), block
    )


@binding.op("build_sparsity_layout_adaption")
def build_sparsity_layout_adaption(
    x: Tensor, layout: Tensor, block: int, block_to: int, lone: bool = False
) -> Call:
    blocks = lone_elements(x) if lone else x
    return call_builder("build_sparsity_layout_adaption", blocks, prepare(layout, block), block_to)


@binding.op("build_sparsity_layout_full")
def build_sparsity_layout_full(x: Tensor, block: int) -> Call:
    return call_builder("build_sparsity_layout_full", x, block)


@binding.op("build_distribution_layout")
def build_distribution_layout(
    index: Tensor, layout: Tensor, dim: int, size: Sequence[int], block: int
) -> Call:
    return call_builder("build_distribution_layout", index, prepare(layout, block), dim, size)


@binding.op("build_sparsity_layout_matmul")
def build_sparsity_layout_matmul(x_layout: Tensor, y_layout: Tensor) -> Call:
    return call_builder("build_sparsity_layout_matmul", prepare(x_layout, 1), prepare(y_layout, 1))


@binding.op("build_sparsity_layout_matmul_fast")
def build_sparsity_layout_matmul_fast(x_layout: Tensor, y_layout: Tensor) -> Call:
    return call_builder("build_sparsity_layout_matmul_fast", prepare(x_layout, 1), prepare(y_layout, 1))


@binding.op("build_sparsity_layout_matmul_outer")
def build_sparsity_layout_matmul_outer(x_layout: Tensor, y_layout: Tensor) -> Call:
    return call_builder("build_sparsity_layout_matmul_outer", prepare(x_layout, 1), prepare(y_layout, 1))
