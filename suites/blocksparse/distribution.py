"""`torch.gather` and `torch.scatter` on blocks. An absent block reads as zeros and drops what is written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Data, Deep, Floats, Ints, Op

from .dense import pack, unpack
from .grids import DEEP, EDGES, IRREGULAR, ORDINARY, Grid, Grids, miscounted, patterns, random_grid, sizes


def gather_oracle(
    x: Tensor, layout: Tensor, dim: int, index: Tensor, index_layout: Tensor, block: int
) -> Tensor:
    return pack(
        unpack(x, layout, block).gather(dim, unpack(index, index_layout, block).long()), index_layout, block
    )


def scatter_reduce_oracle(
    x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int
) -> Tensor:
    batches, rows, columns = target.shape
    zeros = x.new_zeros(batches, rows * block, columns * block)
    return pack(
        zeros.scatter_add(dim, unpack(index, layout, block).long(), unpack(x, layout, block)), target, block
    )


def scatter_oracle(x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int) -> Tensor:
    """Of colliding writes, the largest stands for whichever wins."""
    batches, rows, columns = target.shape
    largest = x.new_full((batches, rows * block, columns * block), -math.inf).scatter_reduce(
        dim, unpack(index, layout, block).long(), unpack(x, layout, block, -math.inf), "amax"
    )
    writes = scatter_reduce_oracle(torch.ones(x.shape, device=x.device), layout, dim, index, target, block)
    return pack(largest, target, block).masked_fill(writes == 0, 0)


def any_winner(
    result: Tensor, x: Tensor, layout: Tensor, dim: int, index: Tensor, target: Tensor, block: int
) -> Tensor:
    """An element that holds one of the values written to it counts as holding the oracle's."""
    expected = scatter_oracle(x, layout, dim, index, target, block)
    if (result.shape, result.device) != (expected.shape, expected.device):
        return result
    landed = gather_oracle(result, target, dim, index, layout, block)
    won = (landed == x) | (landed.isnan() & x.isnan())
    wins = scatter_reduce_oracle(won.float(), layout, dim, index, target, block)
    return torch.where(wins > 0, expected.to(result.dtype), result)


def distribution_layout_oracle(
    index: Tensor, layout: Tensor, dim: int, size: Sequence[int], block: int
) -> Tensor:
    every = layout.new_ones(size[0], size[1] // block, size[2] // block)
    ones = torch.ones(index.shape, device=index.device)
    writes = scatter_reduce_oracle(ones, layout, dim, index, every, block)
    return writes.flatten(1).any(dim=1).reshape(every.shape)


@dataclass(frozen=True)
class Indexing:
    """An index with the layout `grid`, that points along `dim` into a tensor with the layout `other`."""

    grid: Grid
    dim: int
    index: Ints
    other: Grid


@st.composite
def indexings(
    draw: st.DrawFn, source: Grids, dims: Sequence[int] = (2, -1), dtype: str = "int64", absent: bool = False
) -> Indexing:
    """Unless `absent`, the index names only slices of the other tensor whose blocks are all present."""
    grid, dim = draw(source), draw(st.sampled_from(dims))
    shape = list(grid.shape)
    shape[dim] = length = draw(st.sampled_from([3, 2] if absent or grid.bits.size > 1 else [1, 2, 3]))
    other = draw(patterns(shape, grid.block))
    slices = np.moveaxis(other.bits, dim, 0)
    named = draw(st.sampled_from([sorted({0, length - 1}), [length - 1], list(range(length))]))
    slices[named] = True
    if absent:
        slices[named[0], 0] = False
    span = 1 if dim % 3 == 0 else grid.block
    among = [part * span + within for part in named for within in range(span)]
    return Indexing(grid, dim, Ints(grid.blocks_shape, among, dtype=dtype), other)


def along_rows(grid: Grid) -> Indexing:
    """Indices anywhere in the rows of a full tensor, of the same shape."""
    other = replace(grid, bits=np.ones_like(grid.bits))
    return Indexing(grid, 2, Ints(grid.blocks_shape, grid.dense_shape[2], dtype="int32"), other)


def index_classes(build: Callable[[Indexing], Args]) -> dict[str, st.SearchStrategy[Args]]:
    classes = {
        **{name: indexings(edge) for name, edge in EDGES.items() if name != "many rows"},
        "dim 0": indexings(IRREGULAR, dims=[0, -3]),
        "dim 1": indexings(IRREGULAR, dims=[1, -2]),
        "int32 index": indexings(IRREGULAR, dtype="int32"),
    }
    return {name: strategy.map(build) for name, strategy in classes.items()}


def gather_args(case: Indexing) -> Args:
    return case.other.args(dim=case.dim, index=case.index, index_layout=case.grid.layout)


def scatter_reduce_args(case: Indexing) -> Args:
    return case.grid.args(dim=case.dim, index=case.index, target=case.other.layout)


def scatter_args(case: Indexing) -> Args:
    """Without a gradient, since that of a write which lost a collision is not defined."""
    return {**scatter_reduce_args(case), "x": Floats(case.grid.blocks_shape, grad=False)}


def distribution_layout_args(case: Indexing) -> Args:
    index, grid = replace(case.index, strided=False), case.grid
    return {
        "index": index,
        "layout": grid.layout,
        "dim": case.dim,
        "size": case.other.dense_shape,
        "block": grid.block,
    }


@st.composite
def few_targets(draw: st.DrawFn) -> Args:
    """Random indices reach every block from every block, which hides a kernel that reads the wrong ones.
    Here each block points at one of its own, and one element of it at another."""
    blocks, side = draw(st.integers(2, 3)), 16
    targets = draw(st.permutations(range(2 * blocks + 1)))
    index = np.empty((blocks, side, side), dtype=np.int64)
    for block in range(blocks):
        index[block] = targets[2 * block] * side
        index[block, draw(st.integers(0, side - 1)), draw(st.integers(0, side - 1))] = (
            targets[2 * block + 1] * side
        )
    layout, size = (
        Grid(np.ones((1, blocks, 1), dtype=bool), side).layout,
        (1, blocks * side, len(targets) * side),
    )
    return {"index": Data(index.tolist()), "layout": layout, "dim": 2, "size": size, "block": side}


def index_workload(build: Callable[[Indexing], Args]) -> Callable[..., Args]:
    def workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
        return build(along_rows(random_grid(shape, density, block)))

    return workload


def index_op(
    name: str, build: Callable[[Indexing], Args], oracle: Callable[..., Tensor], **contract: Any
) -> Op:
    cases = indexings(ORDINARY).map(build)
    deep = build(along_rows(DEEP))
    return Op(
        name,
        cases,
        oracle,
        classes={
            **index_classes(build),
            "index into absent blocks": indexings(IRREGULAR, absent=True).map(build),
        },
        refuses={
            **miscounted(cases),
            "floating-point index": cases.map(
                lambda args: {**args, "index": Floats(args["index"].shape, grad=False)}
            ),
        },
        workload=index_workload(build),
        workloads=sizes(),
        deep=Deep(deep, [argument for argument in deep if argument not in ("dim", "block")]),
        **contract,
    )


gather = index_op("gather", gather_args, gather_oracle, exact=["forward"])
scatter = index_op("scatter", scatter_args, scatter_oracle, exact=["forward"], observe=any_winner, racy=True)
scatter_reduce = index_op("scatter_reduce", scatter_reduce_args, scatter_reduce_oracle, exact=["backward"])

build_distribution_layout = Op(
    "build_distribution_layout",
    indexings(ORDINARY).map(distribution_layout_args),
    distribution_layout_oracle,
    classes={
        **index_classes(distribution_layout_args),
        "few targets": few_targets(),
        # It has no `deep` case, since its `size` does not grow with a stack of its tensors.
        "thousands of blocks": st.just(
            distribution_layout_args(along_rows(random_grid((2100, 1, 1), 1, 16)))
        ),
    },
    exact=["forward"],
    dtypes=["float32"],
    workload=index_workload(distribution_layout_args),
    workloads=sizes(),
)
