"""The tables that tell each program of the attention kernels which blocks to visit.

Block rows of q and of k are numbered through all heads, so the kernels need not know of heads or groups.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from impl.blocksparse.layout import Layout, segment_starts

# Long lists start first, so that the last programs to finish are short ones. They are sorted only among
# this many block rows, since programs that run together should read the same heads out of L2.
SORTED_TOGETHER = 512


@dataclass(frozen=True, eq=False)
class Schedule:
    """For each block row of one operand, the block rows of the other that it meets."""

    tasks: Tensor
    """One (row, first, diagonal, end) for each block row, in the order of launch."""
    partners: Tensor
    """A row meets `partners[first:end]`. Those from `diagonal` on need the causal mask."""


def by_query(pattern: Layout, group: int, causal: bool) -> Schedule:
    """The keys of each block row of queries. `group` heads of queries share one head of keys."""

    def build() -> Schedule:
        heads, rows, _ = pattern.shape
        queries, keys, diagonal = _pairs(pattern, group, causal)
        return _schedule(queries, keys, diagonal, heads * rows)

    return pattern.derived(("attention by query", group, causal), build)


def by_key(pattern: Layout, group: int, causal: bool) -> Schedule:
    """The queries of each block row of keys, from all the heads of its group."""

    def build() -> Schedule:
        heads, _, columns = pattern.shape
        queries, keys, diagonal = _pairs(pattern, group, causal)
        return _schedule(keys, queries, diagonal, heads // group * columns)

    return pattern.derived(("attention by key", group, causal), build)


def _pairs(pattern: Layout, group: int, causal: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each block with a visible score: its queries, its keys, and whether the causal mask cuts it."""
    _, rows, columns = pattern.shape
    coordinates = pattern.coordinates
    if causal:
        coordinates = coordinates[coordinates[:, 2] <= coordinates[:, 1]]
    head, row, column = coordinates.unbind(1)
    return head * rows + row, head // group * columns + column, (row == column) & causal


def _schedule(owners: Tensor, partners: Tensor, diagonal: Tensor, count: int) -> Schedule:
    # Each owner has two segments: its whole blocks, and then its diagonal ones.
    segments, order = (2 * owners + diagonal).sort(stable=True)
    starts = segment_starts(segments, 2 * count)
    rows = torch.arange(count, device=owners.device)
    first, middle, end = starts[:-1:2], starts[1::2], starts[2::2]
    rank = rows // SORTED_TOGETHER * (len(partners) + 1) - (end - first)
    tasks = torch.stack([rows, first, middle, end], dim=1)[rank.argsort(stable=True)]
    return Schedule(tasks.int(), partners[order].int())
