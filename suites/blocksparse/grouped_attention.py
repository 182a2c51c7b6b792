"""Attention as a decoder calls it: causal, and with heads of queries that share a head of keys."""

from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Ints, Op

from .dense import pack, unpack
from .grids import DEEP, EDGES, Grid, Grids, grids, patterns
from .products import attention_oracle, full, operand, scorers


def grouped_attention_oracle(
    k: Tensor,
    k_layout: Tensor,
    v: Tensor,
    v_layout: Tensor,
    pattern: Tensor,
    block: int,
    causal: bool,
    **others: Any,
) -> Tensor:
    """`flash_attention` with each head of k and v repeated. If `causal`, query i sees no key after i."""
    heads, queries, keys = pattern.shape
    group = heads // len(k_layout)

    def repeated(x: Tensor, layout: Tensor) -> tuple[Tensor, Tensor]:
        wider = layout.repeat_interleave(group, dim=0)
        return pack(unpack(x, layout, block).repeat_interleave(group, dim=0), wider, block), wider

    hidden = torch.zeros(heads, queries * block, keys * block, dtype=torch.bool)
    if causal:
        hidden = torch.ones_like(hidden).triu(1)
    if "mask" in others:
        hidden = hidden | unpack(others["mask"], others["mask_layout"], block).bool()
    others["mask"], others["mask_layout"] = pack(hidden, pattern, block), pattern
    k, k_layout = repeated(k, k_layout)
    v, v_layout = repeated(v, v_layout)
    return attention_oracle(
        k=k, k_layout=k_layout, v=v, v_layout=v_layout, pattern=pattern, block=block, **others
    )


def grouped_args(pattern: Grid, key_heads: int = 1, width: int = 1, causal: bool = True) -> Args:
    heads, queries, keys = pattern.shape
    q = full(heads, queries, width, pattern.block)
    kv = full(key_heads, keys, width, pattern.block)
    operands = {**scorers(q, kv), **operand("v", kv)}
    return {**operands, "pattern": pattern.layout, "block": pattern.block, "causal": causal}


def with_first_block(pattern: Grid) -> Grid:
    """The causal mask could otherwise hide all of a small pattern, and zeros would pass."""
    bits = pattern.bits.copy()
    bits[0, 0, 0] = True
    return replace(pattern, bits=bits)


def cases(source: Grids, **options: Any) -> st.SearchStrategy[Args]:
    return source.map(lambda pattern: grouped_args(with_first_block(pattern), **options))


@st.composite
def with_mask_and_bias(draw: st.DrawFn) -> Args:
    pattern = with_first_block(draw(grids([(2, 2, 2), (2, 3, 2)], [16, 64])))
    masked = draw(patterns(pattern.shape, pattern.block))
    biased = draw(patterns(pattern.shape, pattern.block))
    # Half of the keys are hidden, so some of the first queries see none at all.
    mask = Ints(masked.blocks_shape, [0, 1], dtype="bool")
    return {**grouped_args(pattern), "mask": mask, "mask_layout": masked.layout, **operand("bias", biased)}


SQUARE = grids([(2, 2, 2), (2, 3, 3), (3, 2, 2)])
FOUR_HEADS = grids([(4, 2, 2)], [16, 32])

grouped_attention = Op(
    "grouped_attention",
    cases(SQUARE),
    grouped_attention_oracle,
    classes={
        "two groups": cases(FOUR_HEADS, key_heads=2),
        "two groups, not causal": cases(FOUR_HEADS, key_heads=2, causal=False),
        "one head a group": cases(FOUR_HEADS, key_heads=4),
        "more keys than queries": cases(grids([(2, 2, 3)])),
        "more queries than keys": cases(grids([(2, 3, 2)])),
        "empty rows": EDGES["empty rows"].map(grouped_args),
        "long rows": cases(grids([(1, 9, 9)], [16])),
        "block 128": cases(grids([(2, 2, 2)], [128])),
        "heads of 128": cases(grids([(2, 2, 2)], [64]), width=2),
        "heads of 256": cases(grids([(1, 2, 2)], [64]), width=4),
        "heads wider than 256": cases(grids([(2, 1, 1)], [64]), width=5),
        "three blocks wide": cases(grids([(2, 2, 2)], [16, 32]), width=3),
        "mask and bias": with_mask_and_bias(),
    },
    refuses={"heads that do not divide": cases(FOUR_HEADS, key_heads=3)},
    tf32=True,
    deep=Deep(grouped_args(DEEP), ["q", "q_layout", "k", "k_layout", "v", "v_layout", "pattern"]),
)
