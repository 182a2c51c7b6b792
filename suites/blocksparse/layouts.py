"""Changing the block size, and the builders of layouts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Floats, Op

from .dense import lone_elements, pack, unpack
from .grids import (
    DEEP,
    EDGES,
    IRREGULAR,
    ORDINARY,
    Grid,
    Grids,
    edge_classes,
    grids,
    miscounted,
    one_tensor,
    patterns,
    random_grid,
    sizes,
)
from .products import factors


def occupied(x: Tensor, block: int) -> Tensor:
    batches, height, width = x.shape
    return (x != 0).reshape(batches, height // block, block, width // block, block).any(dim=4).any(dim=2)


def covered(x: Tensor, layout: Tensor, block: int, block_to: int) -> Tensor:
    """The dense tensor, with zeros added up to a multiple of the new block size."""
    dense = unpack(x, layout, block)
    return torch.nn.functional.pad(dense, (0, -dense.shape[2] % block_to, 0, -dense.shape[1] % block_to))


def adapt_layout_oracle(
    x: Tensor, layout: Tensor, block: int, block_to: int, target: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    dense = covered(x, layout, block, block_to)
    result = occupied(dense, block_to) if target is None else target
    return pack(dense, result, block_to), result


def adaption_oracle(x: Tensor, layout: Tensor, block: int, block_to: int, lone: bool = False) -> Tensor:
    return occupied(covered(lone_elements(x) if lone else x, layout, block, block_to), block_to)


def sparsity_layout_oracle(x: Tensor, layout: Tensor, block: int, lone: bool = False) -> Tensor:
    """The builder gets the dense tensor. It is described by blocks so that it has zeros to find."""
    return occupied(unpack(lone_elements(x) if lone else x, layout, block), block)


def reblockings(source: Grids, factor: float) -> st.SearchStrategy[Args]:
    return source.map(lambda grid: grid.args(block_to=int(grid.block * factor)))


@st.composite
def with_target(draw: st.DrawFn) -> Args:
    grid = draw(grids([(2, 1, 2), (1, 2, 1)], [32]))
    block_to = draw(st.sampled_from([16, 32]))
    batches, height, width = grid.dense_shape
    target = draw(patterns((batches, height // block_to, width // block_to), block_to))
    return grid.args(block_to=block_to, target=target.layout)


DOUBLED = reblockings(grids([(1, 2, 2), (2, 2, 4), (1, 4, 2), (2, 4, 2), (3, 2, 2)], [16, 32]), 2)
REBLOCKINGS = {
    "smaller blocks": reblockings(grids([(2, 1, 2), (1, 2, 3), (1, 1, 1)], [32, 64]), 0.5),
    "larger blocks that overhang": reblockings(grids([(2, 3, 2), (1, 1, 3)], [16]), 2),
    "a quarter of the side": reblockings(grids([(1, 1, 2)], [64]), 0.25),
    "same block size": reblockings(IRREGULAR, 1),
    "empty layout": reblockings(EDGES["empty layout"], 1),
}


def adapt_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return one_tensor(shape, density, block, block_to=2 * block)


adapt_layout = Op(
    "adapt_layout",
    DOUBLED,
    adapt_layout_oracle,
    classes={**REBLOCKINGS, "output layout": with_target()},
    refuses=miscounted(DOUBLED),
    exact=["forward", "backward"],
    workload=adapt_workload,
    workloads=sizes(),
    deep=Deep(DEEP.args(block_to=32), ["x", "layout"]),
)


def inspected(args: Args, **others: Any) -> Args:
    """A builder has no gradient, and those of blksprs demand a contiguous tensor."""
    return {**args, "x": Floats(args["x"].shape, grad=False, strided=False), **others}


def adaption_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return inspected(adapt_workload(shape, density, block))


build_sparsity_layout_adaption = Op(
    "build_sparsity_layout_adaption",
    DOUBLED.map(inspected),
    adaption_oracle,
    classes={
        **{name: cases.map(inspected) for name, cases in REBLOCKINGS.items()},
        "one element per block": DOUBLED.map(lambda args: inspected(args, lone=True)),
    },
    exact=["forward"],
    workload=adaption_workload,
    workloads=sizes(),
    deep=Deep(inspected(DEEP.args(block_to=32)), ["x", "layout"]),
)


def builder_cases(source: Grids) -> st.SearchStrategy[Args]:
    return source.map(Grid.args).map(inspected)


def builder_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return inspected(one_tensor(shape, density, block))


def builder_work(aspect: str, x: Tensor, layout: Tensor, block: int) -> tuple[int, int]:
    return layout.numel() * block * block * x.element_size(), 0


build_sparsity_layout = Op(
    "build_sparsity_layout",
    builder_cases(ORDINARY),
    sparsity_layout_oracle,
    classes={
        **edge_classes(builder_cases),
        "one element per block": builder_cases(IRREGULAR).map(lambda args: {**args, "lone": True}),
        "first and last element": st.just(inspected(one_tensor((2, 2, 3), 1, 16), lone=True)),
    },
    exact=["forward"],
    workload=builder_workload,
    workloads=sizes(),
    least_work=builder_work,
    deep=Deep(inspected(DEEP.args()), ["x", "layout"]),
)


def full_layout_oracle(x: Tensor, block: int) -> Tensor:
    return occupied(torch.ones_like(x), block)


def full_args(grid: Grid) -> Args:
    return {"x": Floats(grid.dense_shape, grad=False, extremes=False, strided=False), "block": grid.block}


def full_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    return full_args(random_grid(shape, density, block))


def full_work(aspect: str, x: Tensor, block: int) -> tuple[int, int]:
    return x.numel() // block**2, 0


build_sparsity_layout_full = Op(
    "build_sparsity_layout_full",
    ORDINARY.map(full_args),
    full_layout_oracle,
    classes={"several batches": IRREGULAR.map(full_args)},
    exact=["forward"],
    dtypes=["float32"],
    workload=full_workload,
    workloads=sizes(),
    least_work=full_work,
)


def product_layout_oracle(x_layout: Tensor, y_layout: Tensor) -> Tensor:
    return (x_layout[:, :, :, None] & y_layout[:, None]).any(dim=2)


def outer_layout_oracle(x_layout: Tensor, y_layout: Tensor) -> Tensor:
    return x_layout.any(dim=2)[:, :, None] | y_layout.any(dim=1)[:, None]


def needed_blocks(result: Tensor, x_layout: Tensor, y_layout: Tensor) -> Tensor:
    """An estimate may have any blocks to spare, but must have those of the exact layout."""
    exact = product_layout_oracle(x_layout, y_layout).to(result.device)
    return result & exact if result.shape == exact.shape else result


def layout_pairs(source: Grids) -> st.SearchStrategy[Args]:
    return factors(source).map(lambda three: {"x_layout": three[0].layout, "y_layout": three[1].layout})


def layout_pair_workload(shape: Sequence[int], density: float = 0.5, block: int = 64) -> Args:
    batches, rows, columns = shape
    x, y = random_grid(shape, density, block), random_grid((batches, columns, rows), density, block, seed=1)
    return {"x_layout": x.layout, "y_layout": y.layout}


def product_layout_op(
    name: str, oracle: Callable[..., Tensor], observe: Callable[..., Tensor] | None = None
) -> Op:
    return Op(
        name,
        layout_pairs(ORDINARY),
        oracle,
        classes={
            edge: layout_pairs(EDGES[edge]) for edge in ("several batches", "empty layout", "empty rows")
        },
        exact=["forward"],
        dtypes=["float32"],
        observe=observe,
        workload=layout_pair_workload,
        workloads=sizes(),
    )


build_sparsity_layout_matmul = product_layout_op("build_sparsity_layout_matmul", product_layout_oracle)
build_sparsity_layout_matmul_fast = product_layout_op(
    "build_sparsity_layout_matmul_fast", product_layout_oracle, needed_blocks
)
build_sparsity_layout_matmul_outer = product_layout_op(
    "build_sparsity_layout_matmul_outer", outer_layout_oracle
)
