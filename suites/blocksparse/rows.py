"""Ops along the rows of the dense tensor. Absent blocks take no part."""

import math
from collections.abc import Callable, Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op

from .dense import pack, unpack
from .grids import (
    DEEP,
    INTEGER,
    IRREGULAR,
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

LONG_ROWS = grids([(1, 2, 9), (1, 1, 17)], [16])


def softmax_oracle(x: Tensor, layout: Tensor, block: int, fused: bool = True) -> Tensor:
    """`fused` only chooses between a package's two kernels."""
    return pack(torch.softmax(unpack(x, layout, block, -math.inf), dim=2), layout, block)


def softmax_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(Grid.args)


def softmax_op(name: str, **classes: st.SearchStrategy[Args]) -> Op:
    return Op(
        name,
        softmax_cases(ORDINARY),
        softmax_oracle,
        classes={
            **edge_classes(softmax_cases),
            "long rows": softmax_cases(LONG_ROWS),
            # Kernels that hold a row in registers have another path for one that does not fit.
            "a row past 8192 elements": softmax_cases(st.just(random_grid((1, 1, 130), 1.0, 64))),
            "integer layout": softmax_cases(INTEGER),
            **classes,
        },
        refuses=miscounted(softmax_cases(ORDINARY)),
        workload=one_tensor,
        workloads=sizes(),
        least_work=softmax_work,
        deep=Deep(DEEP.args(), ["x", "layout"]),
    )


def softmax_work(aspect: str, x: Tensor, **_: object) -> tuple[int, int]:
    """Backward reads the result as well as the upstream gradient."""
    return (2 if aspect == "forward" else 3) * x.numel() * x.element_size(), 0


softmax = softmax_op("softmax", unfused=IRREGULAR.map(lambda grid: grid.args(fused=False)))
softmax_fused = softmax_op("softmax_fused")


def one_per_row(values: Tensor, layout: Tensor, block: int, slice_only: bool) -> tuple[Tensor, Tensor]:
    """One block for each block row that is not empty. Only its first column is specified."""
    rows = layout.any(dim=2, keepdim=True)
    column = values.reshape(*rows.shape, block, 1)[rows]
    return torch.nn.functional.pad(column, (0, 0 if slice_only else block - 1), value=math.nan), rows


def row_wise_sum_oracle(x: Tensor, layout: Tensor, block: int, slice_only: bool) -> tuple[Tensor, Tensor]:
    return one_per_row(unpack(x, layout, block).sum(dim=2), layout, block, slice_only)


def row_wise_max_oracle(x: Tensor, layout: Tensor, block: int, slice_only: bool) -> tuple[Tensor, Tensor]:
    return one_per_row(unpack(x, layout, block, -math.inf).amax(dim=2), layout, block, slice_only)


def reduction_cases(source: Grids, slice_only: bool = True, grad: bool = False) -> st.SearchStrategy[Args]:
    return source.map(lambda grid: grid.args(grad=grad, slice_only=slice_only))


def reduction_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return random_grid(shape, density, block).args(grad=False, slice_only=True)


def reduction_op(name: str, oracle: Callable[..., tuple[Tensor, Tensor]], exact: Sequence[str]) -> Op:
    return Op(
        name,
        reduction_cases(ORDINARY),
        oracle,
        classes={
            **edge_classes(reduction_cases),
            "long rows": reduction_cases(LONG_ROWS),
            "padded result": reduction_cases(IRREGULAR, slice_only=False),
            "with gradients": reduction_cases(IRREGULAR, grad=True),
        },
        refuses=miscounted(reduction_cases(ORDINARY)),
        exact=exact,
        workload=reduction_workload,
        workloads=sizes(),
        deep=Deep(DEEP.args(grad=False, slice_only=True), ["x", "layout"]),
    )


row_wise_sum = reduction_op("row_wise_sum", row_wise_sum_oracle, exact=["backward"])
row_wise_max = reduction_op("row_wise_max", row_wise_max_oracle, exact=["forward"])


def row_wise_add_oracle(x: Tensor, layout: Tensor, block: int, y: Tensor) -> Tensor:
    """`y` is laid out as the result of `row_wise_sum`."""
    column = unpack(y[:, :, :1].expand(-1, -1, block), layout.any(dim=2, keepdim=True), block)[:, :, :1]
    return pack(unpack(x, layout, block) + column, layout, block)


def row_wise_sub_oracle(x: Tensor, layout: Tensor, block: int, y: Tensor) -> Tensor:
    return row_wise_add_oracle(x, layout, block, -y)


def shift_args(grid: Grid, padded: bool = False, grad: bool = False) -> Args:
    shape = (int(grid.bits.any(axis=2).sum()), grid.block, grid.block if padded else 1)
    return grid.args(grad=grad, y=Floats(shape, grad=grad))


def shift_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(shift_args)


def shift_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return shift_args(random_grid(shape, density, block))


def shift_op(name: str, oracle: Callable[..., Tensor]) -> Op:
    return Op(
        name,
        shift_cases(ORDINARY),
        oracle,
        classes={
            **edge_classes(shift_cases),
            "padded y": IRREGULAR.map(lambda grid: shift_args(grid, padded=True)),
            "with gradients": IRREGULAR.map(lambda grid: shift_args(grid, grad=True)),
        },
        refuses=miscounted(shift_cases(ORDINARY)),
        nonfinite=True,
        workload=shift_workload,
        workloads=sizes(),
        deep=Deep(shift_args(DEEP), ["x", "layout", "y"]),
    )


row_wise_add = shift_op("row_wise_add", row_wise_add_oracle)
row_wise_sub = shift_op("row_wise_sub", row_wise_sub_oracle)
