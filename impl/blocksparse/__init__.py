"""Block-sparse ops. A tensor is its present blocks, `(count, block, block)`, and a `Layout`."""

from impl.blocksparse.attention import flash_attention
from impl.blocksparse.builders import (
    build_distribution_layout,
    build_sparsity_layout,
    build_sparsity_layout_adaption,
    build_sparsity_layout_full,
    build_sparsity_layout_matmul,
    build_sparsity_layout_matmul_fast,
    build_sparsity_layout_matmul_outer,
)
from impl.blocksparse.conversion import adapt_layout, to_dense, to_sparse
from impl.blocksparse.distribution import gather, scatter, scatter_reduce
from impl.blocksparse.elementwise import broadcast_add, broadcast_sub, exp, row_wise_add, row_wise_sub
from impl.blocksparse.flow import flow_pull, flow_push, merge, repeat, repeat_interleave, split, transpose
from impl.blocksparse.layout import Layout, Route
from impl.blocksparse.product import matmul
from impl.blocksparse.rows import row_wise_max, row_wise_sum, softmax, softmax_fused

__all__ = [
    "Layout",
    "Route",
    "adapt_layout",
    "broadcast_add",
    "broadcast_sub",
    "build_distribution_layout",
    "build_sparsity_layout",
    "build_sparsity_layout_adaption",
    "build_sparsity_layout_full",
    "build_sparsity_layout_matmul",
    "build_sparsity_layout_matmul_fast",
    "build_sparsity_layout_matmul_outer",
    "exp",
    "flash_attention",
    "flow_pull",
    "flow_push",
    "gather",
    "matmul",
    "merge",
    "repeat",
    "repeat_interleave",
    "row_wise_add",
    "row_wise_max",
    "row_wise_sub",
    "row_wise_sum",
    "scatter",
    "scatter_reduce",
    "softmax",
    "softmax_fused",
    "split",
    "to_dense",
    "to_sparse",
    "transpose",
]
