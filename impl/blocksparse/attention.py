"""Attention on a block pattern, composed of `matmul` and `softmax`. It keeps the scores in memory."""

import math

from torch import Tensor

from impl.blocksparse.conversion import adapt_layout
from impl.blocksparse.flow import transpose
from impl.blocksparse.layout import Layout, check_floats, check_partner
from impl.blocksparse.product import matmul
from impl.blocksparse.rows import softmax


def flash_attention(
    q: Tensor,
    q_layout: Layout,
    k: Tensor,
    k_layout: Layout,
    v: Tensor,
    v_layout: Layout,
    pattern: Layout,
    *,
    layout: Layout | None = None,
    scale: float | None = None,
    mask: tuple[Tensor, Layout] | None = None,
    bias: tuple[Tensor, Layout] | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT + bias) @ v` over the blocks of `pattern`, on `layout` or else that of `q`.

    A true element of `mask` hides that key from that query. A query that sees no key gives zeros.
    """
    check_floats(q=q, k=k, v=v)
    scores = matmul(q, q_layout, *transpose(k, k_layout), pattern)
    scores = scores * (max(q_layout.dense_shape[2], 1) ** -0.5 if scale is None else scale)
    if bias is not None:
        check_floats(q=q, bias=bias[0])
        scores = scores + _on_pattern("bias", *bias, pattern)
    if mask is not None:
        hidden = _on_pattern("mask", (mask[0] != 0).to(q.dtype), mask[1], pattern)
        scores = scores.masked_fill(hidden != 0, -math.inf)
    return matmul(softmax(scores, pattern), pattern, v, v_layout, layout or q_layout)


def _on_pattern(name: str, x: Tensor, layout: Layout, pattern: Layout) -> Tensor:
    check_partner(f"the layout of {name}", layout, pattern, pattern.shape)
    return adapt_layout(x, layout, pattern)[0]
