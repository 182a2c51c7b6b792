"""Layouts and block sizes to test and to time on."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from harness import Args, Data, Floats, Workload

Bits = NDArray[np.bool_]

# Cases pay per block, so these hold about a dozen at most. All but the first two have
# unequal sides, which is what shows a swapped stride.
SHAPES = [(1, 1, 1), (1, 1, 2), (2, 2, 3), (2, 3, 2), (3, 1, 2), (2, 1, 4), (3, 2, 1), (1, 3, 4), (2, 1, 3)]


@dataclass(frozen=True, eq=False)
class Grid:
    """A layout and a block size: all that describes a block-sparse tensor but its values."""

    bits: Bits
    block: int
    dtype: str = "bool"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.bits.shape)

    @property
    def dense_shape(self) -> tuple[int, int, int]:
        batches, rows, columns = self.shape
        return batches, rows * self.block, columns * self.block

    @property
    def blocks_shape(self) -> tuple[int, int, int]:
        return int(self.bits.sum()), self.block, self.block

    @property
    def layout(self) -> Data:
        return Data(self.bits.astype(int).tolist(), self.dtype)

    def args(self, *, grad: bool = True, **others: Any) -> Args:
        """The arguments of an op that takes one block-sparse tensor."""
        x = Floats(self.blocks_shape, grad=grad)
        return {"x": x, "layout": self.layout, "block": self.block, **others}


Grids = st.SearchStrategy[Grid]


def random_grid(shape: Sequence[int], density: float = 0.5, block: int = 64, seed: int = 0) -> Grid:
    """A layout in which each block is present with probability `density`."""
    generator = random.Random(seed)
    bits = [generator.random() < density for _ in range(int(np.prod(shape)))]
    return Grid(np.array(bits, dtype=bool).reshape(shape), block)


@st.composite
def patterns(draw: st.DrawFn, shape: Sequence[int], block: int) -> Grid:
    """Irregular layouts of one shape, with a block in every row.

    The bits come from a seed: drawn one by one, Hypothesis's early cases would all be full layouts.
    """
    seed = draw(st.integers(0, 255))
    grid = random_grid(shape, 0.55, block, seed)
    for batch, row in np.argwhere(~grid.bits.any(axis=2)):
        grid.bits[batch, row, (seed + batch + row) % shape[2]] = True
    return grid


@st.composite
def grids(
    draw: st.DrawFn, shapes: Sequence[Sequence[int]] = SHAPES, blocks: Sequence[int] = (16, 32, 64)
) -> Grid:
    return draw(patterns(draw(st.sampled_from(shapes)), draw(st.sampled_from(blocks))))


@st.composite
def with_empty_rows(draw: st.DrawFn) -> Grid:
    grid = draw(grids([(2, 2, 3), (1, 2, 1), (2, 3, 2), (3, 1, 2)]))
    rows = grid.bits.reshape(-1, grid.shape[2])
    rows[draw(st.integers(0, len(rows) - 1))] = False
    return grid


def last_block_only(grid: Grid) -> Grid:
    """Index tables then have one row, and torch gives a dimension of size 1 any stride it likes."""
    alone = emptied(grid)
    alone.bits[-1, -1, -1] = True
    return alone


def emptied(grid: Grid) -> Grid:
    return replace(grid, bits=np.zeros_like(grid.bits))


ORDINARY = grids()
IRREGULAR = grids([(2, 2, 3), (2, 3, 2)])
INTEGER = IRREGULAR.map(lambda grid: replace(grid, dtype="int64"))
EDGES: Mapping[str, Grids] = {
    "several batches": IRREGULAR,
    "empty layout": ORDINARY.map(emptied),
    "one block": IRREGULAR.map(last_block_only),
    "empty rows": with_empty_rows(),
    "many rows": grids([(1, 17, 1), (1, 9, 2)], [16]),
    "block 128": grids([(1, 1, 2), (2, 2, 1)], [128]),
}
# Three blocks, so that a wrapped address cannot land on a copy of the right one.
DEEP = Grid(np.array([[[True, False], [True, True]]]), 64)


def edge_classes(cases: Callable[[Grids], st.SearchStrategy[Args]]) -> dict[str, st.SearchStrategy[Args]]:
    """The input classes that every op with a layout gets."""
    return {name: cases(edge) for name, edge in EDGES.items()}


def miscounted(cases: st.SearchStrategy[Args], name: str = "x") -> dict[str, st.SearchStrategy[Args]]:
    """The refusal that every op with a layout owes: one block more than the layout has."""

    def add_block(args: Args) -> Args:
        count, *sides = args[name].shape
        return {**args, name: replace(args[name], shape=(count + 1, *sides))}

    return {"wrong block count": cases.map(add_block)}


def sizes(small: Sequence[int] = (2, 2, 4), **params: Any) -> list[Workload]:
    """The two standard workloads. The large one holds 0.5 GB of float32, far more than any cache."""
    return [
        Workload("small", {"shape": list(small), "density": 0.5, "block": 32, **params}),
        Workload("large", {"shape": [16, 64, 64], "density": 0.5, "block": 64, **params}, large=True),
    ]


def one_tensor(shape: Sequence[int], density: float = 0.5, block: int = 64, **others: Any) -> Args:
    """The workload of an op that takes one block-sparse tensor; `others` are its options."""
    return random_grid(shape, density, block).args(**others)
