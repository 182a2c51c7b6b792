"""How blksprs spells the ops that compute, and its layout builders."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from harness import Binding, Unsupported, lookup

from .blksprs_flow import Call, cache, public, takes
from .dense import lone_elements, pack, unpack

binding = Binding("blksprs")


def forward_only(*tensors: Tensor) -> None:
    if any(tensor.requires_grad for tensor in tensors):
        raise Unsupported("it offers no gradient for this op")


def axis(function: Any, dim: int) -> list[int]:
    """The `dim` argument. Releases without one work along the last dimension."""
    if takes(function, "dim"):
        return [dim]
    if dim % 3 != 2:
        raise Unsupported(f"its {function.__name__} has no dim")
    return []


@binding.op("matmul")
def matmul(x: Tensor, x_layout: Tensor, y: Tensor, y_layout: Tensor, layout: Tensor, block: int) -> Call:
    function = public("matmul", "ops.matmul")
    options = cache(function)
    return lambda: function(x, x_layout, y, y_layout, layout, block, **options)


@binding.op("softmax")
def softmax(x: Tensor, layout: Tensor, block: int, fused: bool = True) -> Call:
    function = public("softmax", "ops.softmax")
    options = cache(function)
    if not fused and takes(function, "flag_fused"):  # Releases without the flag never fuse.
        options["flag_fused"] = False
    return lambda: function(x, layout, block, **options)


@binding.op("softmax_fused")
def softmax_fused(x: Tensor, layout: Tensor, block: int) -> Call:
    function = public("softmax_fused", "ops.softmax")
    options = cache(function)
    return lambda: function(x, layout, block, **options)


@binding.op("flash_attention")
def flash_attention(
    q: Tensor,
    q_layout: Tensor,
    k: Tensor,
    k_layout: Tensor,
    v: Tensor,
    v_layout: Tensor,
    pattern: Tensor,
    block: int,
    **given: Any,
) -> Call:
    function = public("flash_attention")
    if not takes(function, "sparsity_layout_q"):
        return dense_attention(
            function, [(q, q_layout), (k, k_layout), (v, v_layout)], pattern, block, **given
        )
    names = {
        "layout": "sparsity_layout_o",
        "scale": "scale",
        "mask": "attention_mask",
        "mask_layout": "sparsity_layout_mask",
        "bias": "attention_bias",
        "bias_layout": "sparsity_layout_bias",
    }
    options = {names[name]: value for name, value in given.items()}
    # At first only the table builder could fill a cache, and an empty one was an error.
    builder = lookup(
        "blksprs.ops.flash_attention_build_layout_cache", "blksprs.ops.flash_attention_build_lut"
    )
    if cache(builder):
        options |= cache(function)
    return lambda: function(q, q_layout, k, k_layout, v, v_layout, pattern, block, **options)


def dense_attention(
    function: Any, operands: Sequence[tuple[Tensor, Tensor]], pattern: Tensor, block: int, **given: Any
) -> Call:
    """The first `flash_attention` took dense (batch, sequence, head, width) tensors."""
    if "bias" in given or "layout" in given:
        raise Unsupported("its flash_attention has no bias and no output layout")
    q, k, v = (unpack(x, layout, block)[:, :, None] for x, layout in operands)
    mask = unpack(given["mask"], given["mask_layout"], block) if "mask" in given else None
    return lambda: pack(
        function(q, k, v, pattern, block, given.get("scale"), mask)[:, :, 0], operands[0][1], block
    )


@binding.op("gather")
def gather(x: Tensor, layout: Tensor, dim: int, index: Tensor, index_layout: Tensor, block: int) -> Call:
    function = public("gather", "ops.distribution")
    where, options = axis(function, dim), cache(function)
    return lambda: function(x, layout, *where, index, index_layout, block, **options)


@binding.op("scatter")
def scatter(x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int) -> Call:
    function = public("scatter", "ops.distribution")
    where, options = axis(function, dim), cache(function)
    return lambda: function(x, layout, *where, index, target, block, **options)


@binding.op("scatter_reduce")
def scatter_reduce(x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int) -> Call:
    function = public("scatter_reduce", "ops.distribution")
    where, options = axis(function, dim), cache(function)
    return lambda: function(x, layout, *where, index, target, block, **options)


@binding.op("adapt_layout")
def adapt_layout(x: Tensor, layout: Tensor, block: int, block_to: int, target: Tensor | None = None) -> Call:
    function = public("adapt_layout", "ops.conversion")
    if takes(function, "sparsity_layout_to"):
        return lambda: function(x, layout, block, block_to, target)
    # It used to return the blocks alone, and its users built the layout themselves.
    if target is not None:
        return lambda: (function(x, layout, block, block_to, {"sparsity_layout_to": target}), target)
    build = public("build_sparsity_layout_adaption", "layouting.sparsity_layout")
    result = build(x.detach().contiguous(), layout, block, block_to)
    return lambda: (function(x, layout, block, block_to), result)


@binding.op("row_wise_sum")
def row_wise_sum(x: Tensor, layout: Tensor, block: int, slice_only: bool) -> Call:
    function = public("row_wise_sum", "ops.row_wise_sum")
    forward_only(x)
    return lambda: function(x, layout, block, flag_slice_only=slice_only)


@binding.op("row_wise_max")
def row_wise_max(x: Tensor, layout: Tensor, block: int, slice_only: bool) -> Call:
    function = public("row_wise_max")
    forward_only(x)
    return lambda: function(x, layout, block, flag_slice_only=slice_only)


@binding.op("row_wise_add")
def row_wise_add(x: Tensor, layout: Tensor, block: int, y: Tensor) -> Call:
    function = public("row_wise_add")
    forward_only(x, y)
    return lambda: function(x, layout, y, block)


@binding.op("row_wise_sub")
def row_wise_sub(x: Tensor, layout: Tensor, block: int, y: Tensor) -> Call:
    function = public("row_wise_sub")
    forward_only(x, y)
    return lambda: function(x, layout, y, block)


@binding.op("broadcast_add")
def broadcast_add(x: Tensor, y: Tensor, layout: Tensor, block: int) -> Call:
    function = lookup(
        "blksprs.ops.misc.broadcast_add",
        "blksprs.misc.broadcast_add",
        "blksprs.misc.broadcast_addition.broadcast_addition",
    )
    forward_only(x, y)
    return lambda: function(x, y, layout, block)


@binding.op("broadcast_sub")
def broadcast_sub(x: Tensor, y: Tensor, layout: Tensor, block: int) -> Call:
    function = lookup(
        "blksprs.ops.misc.broadcast_sub",
        "blksprs.misc.broadcast_sub",
        "blksprs.misc.broadcast_addition.broadcast_subtraction",
    )
    forward_only(x, y)
    return lambda: function(x, y, layout, block)


@binding.op("exp")
def exp(x: Tensor, block: int) -> Call:
    function = public("exp", "ops.exp")
    return lambda: function(x, block)


@binding.op("build_sparsity_layout")
def build_sparsity_layout(x: Tensor, layout: Tensor, block: int, lone: bool = False) -> Call:
    function = public("build_sparsity_layout", "layouting.sparsity_layout")
    dense = unpack(lone_elements(x) if lone else x, layout, block)
    return lambda: function(dense, block)


@binding.op("build_sparsity_layout_adaption")
def build_sparsity_layout_adaption(
    x: Tensor, layout: Tensor, block: int, block_to: int, lone: bool = False
) -> Call:
    function = public("build_sparsity_layout_adaption", "layouting.sparsity_layout")
    blocks = lone_elements(x) if lone else x
    return lambda: function(blocks, layout, block, block_to)


@binding.op("build_sparsity_layout_full")
def build_sparsity_layout_full(x: Tensor, block: int) -> Call:
    function = lookup(
        "blksprs.layouting.build_sparsity_layout_full", "blksprs.layouting.build_full_sparsity_layout"
    )
    return lambda: function(x, block)


@binding.op("build_distribution_layout")
def build_distribution_layout(
    index: Tensor, layout: Tensor, dim: int, size: Sequence[int], block: int
) -> Call:
    function = public("build_distribution_layout", "layouting.distribution_layout")
    where = axis(function, dim)
    return lambda: function(index, layout, *where, size, block)


@binding.op("build_sparsity_layout_matmul")
def build_sparsity_layout_matmul(x_layout: Tensor, y_layout: Tensor) -> Call:
    function = public("build_sparsity_layout_matmul", "layouting.sparsity_layout")
    return lambda: function(x_layout, y_layout)


@binding.op("build_sparsity_layout_matmul_fast")
def build_sparsity_layout_matmul_fast(x_layout: Tensor, y_layout: Tensor) -> Call:
    function = public("build_sparsity_layout_matmul_fast", "layouting.sparsity_layout")
    return lambda: function(x_layout, y_layout)


@binding.op("build_sparsity_layout_matmul_outer")
def build_sparsity_layout_matmul_outer(x_layout: Tensor, y_layout: Tensor) -> Call:
    function = public("build_sparsity_layout_matmul_outer")
    return lambda: function(x_layout, y_layout)
