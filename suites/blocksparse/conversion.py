"""Between dense tensors and blocks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op

from .dense import pack, unpack
from .grids import (
    DEEP,
    INTEGER,
    ORDINARY,
    Grid,
    Grids,
    edge_classes,
    grids,
    miscounted,
    one_tensor,
    random_grid,
    sizes,
)


def dense_args(grid: Grid) -> Args:
    return {"x": Floats(grid.dense_shape), "layout": grid.layout, "block": grid.block}


def to_sparse_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(dense_args)


def too_narrow(grid: Grid) -> Args:
    batches, height, width = grid.dense_shape
    return {**dense_args(grid), "x": Floats((batches, height, width - 1))}


def to_sparse_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return dense_args(random_grid(shape, density, block))


def to_sparse_work(aspect: str, x: Tensor, layout: Tensor, block: int) -> tuple[int, int]:
    """Forward never reads the absent blocks; backward has to write their zeros."""
    present = int(layout.sum()) * block * block
    return (present + (present if aspect == "forward" else x.numel())) * x.element_size(), 0


to_sparse = Op(
    "to_sparse",
    to_sparse_cases(ORDINARY),
    pack,
    classes={
        **edge_classes(to_sparse_cases),
        "block 8": to_sparse_cases(grids(blocks=[8])),
        "integer layout": to_sparse_cases(INTEGER),
    },
    refuses={"width not a multiple of the block": ORDINARY.map(too_narrow)},
    exact=["forward", "backward"],
    nonfinite=True,
    workload=to_sparse_workload,
    workloads=sizes(),
    least_work=to_sparse_work,
    deep=Deep(dense_args(DEEP), ["x", "layout"]),
)


def to_dense_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(Grid.args)


def to_dense_work(aspect: str, x: Tensor, layout: Tensor, block: int, fill: float = 0.0) -> tuple[int, int]:
    dense = layout.numel() * block * block
    return (x.numel() + (dense if aspect == "forward" else x.numel())) * x.element_size(), 0


def with_a_two(grid: Grid) -> Args:
    """A layout that sums to the number of blocks, and so passes a check of the count alone."""
    layout = replace(grid.layout, values=[[[2]]], dtype="int64")
    return {"x": Floats((2, grid.block, grid.block)), "layout": layout, "block": grid.block}


to_dense = Op(
    "to_dense",
    to_dense_cases(ORDINARY),
    unpack,
    classes={
        **edge_classes(to_dense_cases),
        "block 8": to_dense_cases(grids(blocks=[8])),
        "integer layout": to_dense_cases(INTEGER),
        "fill value": st.builds(
            Grid.args, grids([(2, 2, 3), (2, 1, 4)]), fill=st.sampled_from([1.5, -math.inf, -3.0])
        ),
    },
    refuses={**miscounted(to_dense_cases(ORDINARY)), "layout not 0 or 1": ORDINARY.map(with_a_two)},
    exact=["forward", "backward"],
    nonfinite=True,
    workload=one_tensor,
    workloads=sizes(),
    least_work=to_dense_work,
    deep=Deep(DEEP.args(), ["x", "layout"]),
)
