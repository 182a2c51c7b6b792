"""Hypothesis strategies for shapes and tensors. Part of the API that suites are written with."""

from collections.abc import Sequence

from hypothesis import strategies as st

from harness.suite.op import Args
from harness.suite.tensors import Floats

__all__ = ["alike", "same_shape", "shapes", "sizes"]


def sizes(most: int = 130, least: int = 1) -> st.SearchStrategy[int]:
    """Sizes that favour the edges of tiles: each power of two and its two neighbours."""
    if not 0 <= least <= most:
        raise ValueError(f"sizes(most={most}, least={least}): give 0 <= least <= most")
    edges = {2**power + step for power in range(most.bit_length()) for step in (-1, 0, 1)} | {least, most}
    return st.sampled_from(sorted(size for size in edges if least <= size <= most)) | st.integers(least, most)


def shapes(
    rank: int = 2, *, square: bool = False, most: int | None = None
) -> st.SearchStrategy[tuple[int, ...]]:
    """Few rows and a last dimension of up to `most`, which by default spans several tiles of a kernel."""
    if rank < 1:
        raise ValueError(f"shapes(rank={rank}): give a rank of 1 or more")
    if square:
        return sizes(most or 65).map(lambda size: (size,) * rank)
    return st.tuples(*[st.integers(1, 6)] * (rank - 1), sizes(most or (2100 if rank == 1 else 520)))


def same_shape(names: Sequence[str], shape: Sequence[int], *, grad: bool = True) -> Args:
    """Arguments that are all float tensors of this shape."""
    return {name: Floats(shape, grad=grad) for name in names}


def alike(
    names: Sequence[str], shape: st.SearchStrategy[Sequence[int]], *, grad: bool = True
) -> st.SearchStrategy[Args]:
    """Arguments that are all float tensors of one drawn shape."""
    return shape.map(lambda drawn: same_shape(names, drawn, grad=grad))
