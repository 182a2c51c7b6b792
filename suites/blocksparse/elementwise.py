"""`exp`, and the outer sum and difference of two batches of vectors."""

from collections.abc import Callable, Sequence

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op

from .dense import pack
from .grids import DEEP, EDGES, ORDINARY, Grid, emptied, grids, random_grid, sizes


def exp_oracle(x: Tensor, block: int) -> Tensor:
    return x.exp()


def exp_args(grid: Grid) -> Args:
    return {"x": Floats(grid.blocks_shape), "block": grid.block}


def exp_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return exp_args(random_grid(shape, density, block))


exp = Op(
    "exp",
    ORDINARY.map(exp_args),
    exp_oracle,
    classes={name: EDGES[name].map(exp_args) for name in ("several batches", "empty layout", "block 128")},
    nonfinite=True,
    workload=exp_workload,
    workloads=sizes(),
    deep=Deep(exp_args(DEEP), ["x"]),
)


def broadcast_add_oracle(x: Tensor, y: Tensor, layout: Tensor, block: int) -> Tensor:
    return pack(x[:, :, None] + y[:, None, :], layout, block)


def broadcast_sub_oracle(x: Tensor, y: Tensor, layout: Tensor, block: int) -> Tensor:
    return pack(x[:, :, None] - y[:, None, :], layout, block)


def broadcast_args(grid: Grid, grad: bool = False) -> Args:
    batches, height, width = grid.dense_shape
    x, y = Floats((batches, height), grad=grad), Floats((batches, width), grad=grad)
    return {"x": x, "y": y, "layout": grid.layout, "block": grid.block}


def broadcast_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return broadcast_args(random_grid(shape, density, block))


# blksprs takes only vectors of one length, so other layouts come in with the gradients, which it lacks too.
SQUARE = grids([(1, 1, 1), (2, 2, 2), (1, 3, 3), (3, 2, 2), (3, 1, 1)])
BROADCAST_CLASSES: dict[str, st.SearchStrategy[Args]] = {
    "several batches": grids([(3, 2, 2), (2, 3, 3)]).map(broadcast_args),
    "empty layout": SQUARE.map(emptied).map(broadcast_args),
    "block 128": grids([(1, 2, 2)], [128]).map(broadcast_args),
    "with gradients": EDGES["empty rows"].map(lambda grid: broadcast_args(grid, grad=True)),
}


def broadcast_op(name: str, oracle: Callable[..., Tensor]) -> Op:
    return Op(
        name,
        SQUARE.map(broadcast_args),
        oracle,
        classes=BROADCAST_CLASSES,
        nonfinite=True,
        workload=broadcast_workload,
        workloads=sizes(small=[2, 3, 3]),
        deep=Deep(broadcast_args(DEEP), ["x", "y", "layout"]),
    )


broadcast_add = broadcast_op("broadcast_add", broadcast_add_oracle)
broadcast_sub = broadcast_op("broadcast_sub", broadcast_sub_oracle)
