"""Attention on a block pattern."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from impl.blocksparse.conversion import adapt_layout
from impl.blocksparse.flow import repeat_interleave, transpose
from impl.blocksparse.layout import Layout, check_blocks, check_floats, check_layout, check_partner
from impl.blocksparse.paths import on_kernels
from impl.blocksparse.product import SMALLEST_DOT, matmul
from impl.blocksparse.rows import softmax

Sparse = tuple[Tensor, Layout]

# The fused kernels hold a whole head in registers.
WIDEST_HEAD = 256


@dataclass(frozen=True, eq=False)
class Scoring:
    """How the scores are made from q and k."""

    pattern: Layout
    group: int
    """How many consecutive heads of q share one head of k and v."""
    scale: float
    causal: bool
    mask_layout: Layout | None
    bias_layout: Layout | None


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
    mask: Sparse | None = None,
    bias: Sparse | None = None,
    causal: bool = False,
) -> Tensor:
    """`softmax(scale * q @ k.mT + bias) @ v` over the blocks of `pattern`, on `layout` or else that of `q`.

    The batches of the layouts are heads. If k and v have fewer than q, consecutive heads of q share one.
    A true element of `mask` hides that key from that query, and `causal` hides key j from query i if j > i.
    A query that sees no key gives zeros.
    """
    if layout is None:
        layout = q_layout
    group = _check_operands((q, q_layout), (k, k_layout), (v, v_layout), pattern, layout)
    mask_blocks, mask_layout = _checked_on_pattern("mask", mask, pattern)
    bias_blocks, bias_layout = _checked_on_pattern("bias", bias, pattern)
    if bias_blocks is not None:
        check_floats(q=q, bias=bias_blocks)
    if scale is None:
        scale = max(q_layout.dense_shape[2], 1) ** -0.5
    scoring = Scoring(pattern, group, scale, bool(causal), mask_layout, bias_layout)

    widths = (q_layout.dense_shape[2], v_layout.dense_shape[2])
    fits = pattern.block >= SMALLEST_DOT and all(0 < width <= WIDEST_HEAD for width in widths)
    attend = _fused if on_kernels(q) and fits and pattern.count else _composed
    return attend((q, q_layout), (k, k_layout), (v, v_layout), mask_blocks, bias_blocks, scoring, layout)


def _check_operands(q: Sparse, k: Sparse, v: Sparse, pattern: Layout, layout: Layout) -> int:
    """Returns the size of a group of heads."""
    check_blocks("q", *q)
    check_blocks("k", *k)
    check_blocks("v", *v)
    check_layout("pattern", pattern)
    check_floats(q=q[0], k=k[0], v=v[0])
    heads, queries, keys = pattern.shape
    width, key_heads, value_width = q[1].shape[2], k[1].shape[0], v[1].shape[2]
    group = max(heads // max(key_heads, 1), 1)
    if key_heads * group != heads:
        raise ValueError(f"k has {key_heads} heads, which does not divide the {heads} of the pattern")
    check_partner("the layout of q", q[1], pattern, (heads, queries, width))
    check_partner("the layout of k", k[1], pattern, (key_heads, keys, width))
    check_partner("the layout of v", v[1], pattern, (key_heads, keys, value_width))
    check_partner("the output layout", layout, pattern, (heads, queries, value_width))
    return group


def _checked_on_pattern(name: str, given: Sparse | None, pattern: Layout) -> Sparse | tuple[None, None]:
    if given is None:
        return None, None
    check_blocks(name, *given)
    check_partner(f"the layout of {name}", given[1], pattern, pattern.shape)
    return given


def _composed(
    q: Sparse,
    k: Sparse,
    v: Sparse,
    mask: Tensor | None,
    bias: Tensor | None,
    scoring: Scoring,
    layout: Layout,
) -> Tensor:
    """Attention out of `matmul` and `softmax`. It takes any size and dtype, and stores the scores."""
    pattern = scoring.pattern
    # The scores and their gradient pass float16's range long before the result does.
    dtype = q[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    q, k, v = ((blocks.to(wide), its_layout) for blocks, its_layout in (q, k, v))
    if scoring.group > 1:
        k = repeat_interleave(*k, scoring.group)
        v = repeat_interleave(*v, scoring.group)
    scores = matmul(*q, *transpose(*k), pattern) * scoring.scale
    if bias is not None and scoring.bias_layout is not None:
        scores = scores + adapt_layout(bias, scoring.bias_layout, pattern)[0]
    if mask is not None and scoring.mask_layout is not None:
        hidden, _ = adapt_layout((mask != 0).to(scores.dtype), scoring.mask_layout, pattern)
        scores = scores.masked_fill(hidden != 0, -math.inf)
    if scoring.causal:
        scores = scores.masked_fill(_in_the_future(pattern), -math.inf)
    return matmul(softmax(scores, pattern), pattern, *v, layout).to(dtype)


def _in_the_future(pattern: Layout) -> Tensor:
    """For each score, whether its key comes after its query."""
    within = torch.arange(pattern.block, device=pattern.device)
    queries = pattern.coordinates[:, 1, None] * pattern.block + within
    keys = pattern.coordinates[:, 2, None] * pattern.block + within
    return keys[:, None, :] > queries[:, :, None]


def _fused(
    q: Sparse,
    k: Sparse,
    v: Sparse,
    mask: Tensor | None,
    bias: Tensor | None,
    scoring: Scoring,
    layout: Layout,
) -> Tensor:
    """Brings the operands into the one form that the kernels read: contiguous, with every block present."""
    if mask is not None:
        mask = mask.bool().contiguous()
    if bias is not None:
        bias = bias.contiguous()
    out = _FusedAttention.apply(_filled(*q), _filled(*k), _filled(*v), mask, bias, scoring)
    if _is_full(layout):
        return out
    return adapt_layout(out, _full(layout), layout)[0]


def _is_full(layout: Layout) -> bool:
    return layout.count == math.prod(layout.shape)


def _full(layout: Layout) -> Layout:
    return layout.derived("full", lambda: Layout(torch.ones_like(layout.mask), layout.block))


def _filled(x: Tensor, layout: Layout) -> Tensor:
    if _is_full(layout):
        return x.contiguous()
    return adapt_layout(x, layout, _full(layout))[0]


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, scoring: Scoring
    ) -> Tensor:
        from impl.blocksparse.kernels.attention_forward import forward

        out, statistics = forward(q, k, v, mask, bias, scoring)
        ctx.scoring = scoring
        ctx.save_for_backward(q, k, v, mask, bias, out, statistics)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from impl.blocksparse.kernels.attention_backward import backward

        q, k, v, mask, bias, out, statistics = ctx.saved_tensors
        # Blocks of the bias that the pattern lacks keep these zeros.
        dbias = torch.zeros_like(bias) if ctx.needs_input_grad[4] else None
        dq, dk, dv = backward(q, k, v, mask, bias, ctx.scoring, out, statistics, gradient.contiguous(), dbias)
        return dq, dk, dv, None, dbias, None
