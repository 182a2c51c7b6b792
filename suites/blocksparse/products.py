"""The product of two block-sparse tensors, and attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Ints, Op, Workload

from .dense import pack, unpack
from .grids import (
    DEEP,
    EDGES,
    INTEGER,
    IRREGULAR,
    ORDINARY,
    Grid,
    Grids,
    edge_classes,
    emptied,
    grids,
    miscounted,
    patterns,
    random_grid,
    sizes,
)


def matmul_oracle(
    x: Tensor, x_layout: Tensor, y: Tensor, y_layout: Tensor, layout: Tensor, block: int
) -> Tensor:
    return pack(unpack(x, x_layout, block) @ unpack(y, y_layout, block), layout, block)


def operand(name: str, grid: Grid, **values: Any) -> Args:
    return {name: Floats(grid.blocks_shape, **values), f"{name}_layout": grid.layout}


def matmul_args(x: Grid, y: Grid, result: Grid) -> Args:
    return {**operand("x", x), **operand("y", y), "layout": result.layout, "block": x.block}


@st.composite
def factors(draw: st.DrawFn, source: Grids) -> tuple[Grid, Grid, Grid]:
    """The layouts of x, y and the result. The simplest y has as many columns as x has rows, up to 2."""
    x = draw(source)
    batches, rows, inner = x.shape
    columns = draw(st.sampled_from([min(rows, 2), 1, 3 if rows < 3 else 2]))
    y, result = (draw(patterns((batches, side, columns), x.block)) for side in (inner, rows))
    return x, replace(y, dtype=x.dtype), replace(result, dtype=x.dtype)


def matmul_cases(source: Grids) -> st.SearchStrategy[Args]:
    return factors(source).map(lambda three: matmul_args(*three))


def matmul_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    """`shape` is the layout of x and of the result. All three layouts have the same density."""
    batches, _, columns = shape
    shapes = (shape, (batches, columns, columns), shape)
    return matmul_args(*(random_grid(each, density, block, seed) for seed, each in enumerate(shapes)))


def matmul_work(
    aspect: str, x: Tensor, x_layout: Tensor, y: Tensor, y_layout: Tensor, layout: Tensor, block: int
) -> tuple[int, int]:
    """Only pairs of present blocks that meet in a present output block need multiplying."""
    terms = int((x_layout.double() @ y_layout.double() * layout).sum())
    passes = 1 if aspect == "forward" else 2
    elements = passes * (x.numel() + y.numel()) + int(layout.sum()) * block**2
    return elements * x.element_size(), passes * terms * 2 * block**3


matmul = Op(
    "matmul",
    matmul_cases(ORDINARY),
    matmul_oracle,
    classes={
        **edge_classes(matmul_cases),
        "empty output layout": factors(ORDINARY).map(lambda g: matmul_args(g[0], g[1], emptied(g[2]))),
        "long rows": matmul_cases(grids([(1, 1, 9)], [16])),
        "integer layout": matmul_cases(INTEGER),
    },
    refuses={
        **miscounted(matmul_cases(ORDINARY)),
        "inner sizes differ": IRREGULAR.map(lambda grid: matmul_args(grid, grid, grid)),
    },
    tf32=True,
    workload=matmul_workload,
    workloads=[
        *sizes(),
        Workload("large, bfloat16", {"shape": [16, 64, 64]}, dtype="bfloat16", large=True),
    ],
    least_work=matmul_work,
    deep=Deep(matmul_args(DEEP, DEEP, DEEP), ["x", "x_layout", "y", "y_layout", "layout"]),
)


def attention_oracle(
    q: Tensor,
    q_layout: Tensor,
    k: Tensor,
    k_layout: Tensor,
    v: Tensor,
    v_layout: Tensor,
    pattern: Tensor,
    block: int,
    layout: Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    mask_layout: Tensor | None = None,
    bias: Tensor | None = None,
    bias_layout: Tensor | None = None,
) -> Tensor:
    """A true element of `mask` hides a key. A query that sees no key gives zeros."""
    scores = unpack(q, q_layout, block) @ unpack(k, k_layout, block).mT
    scores = scores * ((q_layout.shape[2] * block) ** -0.5 if scale is None else scale)
    hidden = ~pattern.repeat_interleave(block, dim=1).repeat_interleave(block, dim=2)
    if bias is not None and bias_layout is not None:
        scores = scores + unpack(bias, bias_layout, block)
    if mask is not None and mask_layout is not None:
        hidden = hidden | unpack(mask, mask_layout, block).bool()
    blind = hidden.all(dim=2, keepdim=True)
    scores = scores.masked_fill(hidden & ~blind, -math.inf)
    # The weights sum to 1. Dividing by their sum makes the gradient of the scores use the rounded result, as
    # every fused kernel's does, torch's own included. `softmax` would understate what 16 bits lose there.
    weights = (scores - scores.detach().logsumexp(dim=2, keepdim=True)).exp()
    result = (weights @ unpack(v, v_layout, block)) / weights.sum(dim=2, keepdim=True)
    return pack(result.masked_fill(blind, 0), q_layout if layout is None else layout, block)


def full(batches: int, rows: int, columns: int, block: int) -> Grid:
    return Grid(np.ones((batches, rows, columns), dtype=bool), block)


def scorers(q: Grid, k: Grid, mean: float = 0.0) -> Args:
    """q and k stay out of the value classes, and `mean` makes their scores large instead.

    Scores near 1e12 turn softmax into argmax, where any rounding may rightly pick another key.
    """
    return {**operand("q", q, mean=mean, extremes=False), **operand("k", k, mean=mean, extremes=False)}


def attention_args(pattern: Grid, width: int = 1, mean: float = 0.0) -> Args:
    batches, queries, keys = pattern.shape
    q, kv = full(batches, queries, width, pattern.block), full(batches, keys, width, pattern.block)
    operands = {**scorers(q, kv, mean), **operand("v", kv)}
    return {**operands, "pattern": pattern.layout, "block": pattern.block}


def attention_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(attention_args)


@st.composite
def attention_with(draw: st.DrawFn, option: str) -> Args:
    pattern = draw(grids([(2, 2, 3), (1, 3, 2)], [16, 32]))
    (batches, queries, keys), block = pattern.shape, pattern.block
    if option == "scale":
        return {**attention_args(pattern), "scale": draw(st.sampled_from([0.5, 0.05, -0.25]))}
    if option == "large scores":  # About 100, where exp() overflows in float32.
        return attention_args(pattern, mean=5.0)
    if option == "two blocks wide":
        return attention_args(pattern, 2)
    if option == "wider values":
        wider = operand("v", full(batches, keys, 2, block))
        return {**attention_args(pattern), **wider, "layout": full(batches, queries, 2, block).layout}
    if option == "sparse operands":
        q, k, v = (draw(patterns((batches, rows, 2), block)) for rows in (queries, keys, keys))
        return {**attention_args(pattern), **scorers(q, k), **operand("v", v)}
    extra = draw(patterns(pattern.shape, block))
    if option == "bias":
        return {**attention_args(pattern), **operand("bias", extra)}
    mask = Ints(extra.blocks_shape, [0, 0, 1], dtype="bool")
    return {**attention_args(pattern), "mask": mask, "mask_layout": extra.layout}


def attention_workload(shape: Sequence[int], density: float = 0.5, block: int = 64, width: int = 1) -> Args:
    """`shape` is the pattern's, and `width` is the head's size in blocks."""
    return attention_args(random_grid(shape, density, block), width)


def attention_work(
    aspect: str, q: Tensor, k: Tensor, v: Tensor, q_layout: Tensor, pattern: Tensor, block: int, **_: object
) -> tuple[int, int]:
    """Two products forward and four backward, with the scores never leaving the chip."""
    passes = 1 if aspect == "forward" else 2
    elements = passes * (2 * q.numel() + k.numel() + v.numel())
    return elements * q.element_size(), passes * 4 * int(pattern.sum()) * q_layout.shape[2] * block**3


OPTIONS = ("scale", "mask", "bias", "large scores", "two blocks wide", "wider values", "sparse operands")

flash_attention = Op(
    "flash_attention",
    attention_cases(ORDINARY),
    attention_oracle,
    classes={
        **{name: attention_cases(EDGES[name]) for name in ("several batches", "empty layout", "empty rows")},
        **{option: attention_with(option) for option in OPTIONS},
    },
    refuses=miscounted(attention_cases(ORDINARY), "q"),
    tf32=True,
    workload=attention_workload,
    workloads=sizes(),
    least_work=attention_work,
)
