"""Ops that move every block exactly once: `split`, `merge` and `transpose`."""

from dataclasses import replace

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Op

from .dense import pack, unpack
from .grids import DEEP, ORDINARY, Grid, Grids, edge_classes, grids, miscounted, one_tensor, sizes


def side_by_side_to_batches(x: Tensor, partitions: int) -> Tensor:
    return torch.stack(x.chunk(partitions, dim=2), dim=1).flatten(0, 1)


def batches_to_side_by_side(x: Tensor, partitions: int) -> Tensor:
    return torch.cat([x[part::partitions] for part in range(partitions)], dim=2)


def split_oracle(x: Tensor, layout: Tensor, block: int, partitions: int, dim: int) -> tuple[Tensor, Tensor]:
    """Cut each matrix into `partitions` along its columns; the parts become consecutive batches."""
    result = side_by_side_to_batches(layout, partitions)
    return pack(side_by_side_to_batches(unpack(x, layout, block), partitions), result, block), result


def merge_oracle(x: Tensor, layout: Tensor, block: int, partitions: int, dim: int) -> tuple[Tensor, Tensor]:
    result = batches_to_side_by_side(layout, partitions)
    return pack(batches_to_side_by_side(unpack(x, layout, block), partitions), result, block), result


def transpose_oracle(x: Tensor, layout: Tensor, block: int) -> tuple[Tensor, Tensor]:
    return pack(unpack(x, layout, block).mT, layout.mT, block), layout.mT


@st.composite
def partitioned(draw: st.DrawFn, source: Grids, axis: int) -> Args:
    grid = draw(source)
    size = grid.shape[axis]
    # One partition comes last, since it moves nothing.
    partitions = draw(st.sampled_from([n for n in (2, 3, 4, 1) if size % n == 0]))
    return grid.args(partitions=partitions, dim=draw(st.sampled_from([2, -1])))


def split_cases(source: Grids) -> st.SearchStrategy[Args]:
    return partitioned(source, axis=2)


def merge_cases(source: Grids) -> st.SearchStrategy[Args]:
    return partitioned(source, axis=0)


def transpose_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(Grid.args)


UNEVEN = {"uneven partitions": grids([(3, 1, 3)]).map(lambda grid: grid.args(partitions=2, dim=2))}

split = Op(
    "split",
    split_cases(grids([(1, 1, 1), (1, 1, 2), (2, 2, 4), (1, 2, 6), (2, 3, 2), (1, 3, 4), (2, 2, 3)])),
    split_oracle,
    classes=edge_classes(split_cases),
    refuses={**miscounted(split_cases(ORDINARY)), **UNEVEN},
    exact=["forward", "backward"],
    nonfinite=True,
    workload=one_tensor,
    workloads=sizes(partitions=2, dim=2),
    deep=Deep(DEEP.args(partitions=2, dim=2), ["x", "layout"]),
)

merge = Op(
    "merge",
    merge_cases(grids([(1, 1, 1), (2, 1, 1), (4, 2, 2), (6, 2, 1), (2, 2, 3), (4, 1, 3), (3, 2, 2)])),
    merge_oracle,
    classes=edge_classes(merge_cases),
    refuses={**miscounted(merge_cases(ORDINARY)), **UNEVEN},
    exact=["forward", "backward"],
    nonfinite=True,
    workload=one_tensor,
    workloads=sizes(partitions=2, dim=2),
    deep=Deep(replace(DEEP, bits=DEEP.bits.reshape(2, 2, 1)).args(partitions=2, dim=2), ["x", "layout"]),
)

transpose = Op(
    "transpose",
    transpose_cases(ORDINARY),
    transpose_oracle,
    classes=edge_classes(transpose_cases),
    refuses=miscounted(transpose_cases(ORDINARY)),
    exact=["forward", "backward"],
    nonfinite=True,
    workload=one_tensor,
    workloads=sizes(),
    deep=Deep(DEEP.args(), ["x", "layout"]),
)
