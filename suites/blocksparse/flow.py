"""The gather and the scatter-add of whole blocks, on which the ops that move blocks are built.

`table` has the layout's shape. For each present block it names a block of the other tensor, and it is
-1 elsewhere. Both ops are a package's inner routines, so they get contiguous blocks and no gradient;
the public ops above them are checked on every memory layout.
"""

import random
from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Data, Floats, Op

from .grids import ORDINARY, Grid, Grids, edge_classes, random_grid, sizes


def flow_pull_oracle(x: Tensor, layout: Tensor, table: Tensor, block: int) -> Tensor:
    return x[table[layout]]


def flow_push_oracle(x: Tensor, layout: Tensor, table: Tensor, block: int, count: int) -> Tensor:
    return x.new_zeros(count, block, block).index_add(0, table[layout], x)


def routed(grid: Grid, targets: Sequence[int], blocks: int) -> Args:
    table = np.full(grid.shape, -1)
    table[grid.bits] = targets
    x = Floats((blocks, grid.block, grid.block), grad=False, strided=False)
    return {"x": x, "layout": grid.layout, "table": Data(table.tolist()), "block": grid.block}


@st.composite
def routes(draw: st.DrawFn, source: Grids) -> tuple[Grid, list[int], int]:
    grid = draw(source)
    present = grid.blocks_shape[0]
    count = present // 2 + draw(st.integers(1, 3))
    return grid, random.Random(draw(st.integers(0, 255))).choices(range(count), k=present), count


def pull_args(grid: Grid, targets: Sequence[int], count: int) -> Args:
    return routed(grid, targets, count)


def push_args(grid: Grid, targets: Sequence[int], count: int) -> Args:
    return {**routed(grid, targets, len(targets)), "count": count}


def pull_cases(source: Grids) -> st.SearchStrategy[Args]:
    return routes(source).map(lambda route: pull_args(*route))


def push_cases(source: Grids) -> st.SearchStrategy[Args]:
    return routes(source).map(lambda route: push_args(*route))


def shuffled(shape: Sequence[int], density: float, block: int) -> tuple[Grid, list[int], int]:
    grid = random_grid(shape, density, block)
    count = grid.blocks_shape[0]
    return grid, random.Random(0).sample(range(count), count), count


def pull_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return pull_args(*shuffled(shape, density, block))


def push_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return push_args(*shuffled(shape, density, block))


flow_pull = Op(
    "flow_pull",
    pull_cases(ORDINARY),
    flow_pull_oracle,
    classes=edge_classes(pull_cases),
    exact=["forward"],
    nonfinite=True,
    workload=pull_workload,
    workloads=sizes(),
)

flow_push = Op(
    "flow_push",
    push_cases(ORDINARY),
    flow_push_oracle,
    classes=edge_classes(push_cases),
    workload=push_workload,
    workloads=sizes(),
)
