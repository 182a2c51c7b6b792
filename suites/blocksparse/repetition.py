"""`Tensor.repeat` and `Tensor.repeat_interleave` on blocks. `keep` limits the output to a layout."""

from collections.abc import Sequence

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Deep, Op, Workload

from .dense import pack, unpack
from .grids import DEEP, IRREGULAR, ORDINARY, Grids, edge_classes, miscounted, one_tensor, patterns, sizes


def cache_classes(cases: st.SearchStrategy[Args]) -> dict[str, st.SearchStrategy[Args]]:
    return {"layout cache reused": cases.map(lambda args: {**args, "caching": "reused"})}


def repeat_oracle(
    x: Tensor,
    layout: Tensor,
    block: int,
    repeats: Sequence[int],
    keep: Tensor | None = None,
    caching: str = "",
) -> tuple[Tensor, Tensor]:
    """`caching` is for the binding: "off" forbids a layout cache; "reused" asks for its second use."""
    result = layout.repeat(*repeats)
    if keep is not None:
        result = result & keep
    return pack(unpack(x, layout, block).repeat(*repeats), result, block), result


@st.composite
def repeat_cases(draw: st.DrawFn, source: Grids, keep: bool = False) -> Args:
    grid = draw(source)
    options = [(2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 1), (1, 1, 3), (2, 1, 2), (1, 2, 2), (3, 1, 1)]
    repeats = draw(st.sampled_from(options if grid.bits.sum() <= 6 else options[:4]))
    if not keep:
        return grid.args(repeats=repeats)
    shape = [size * times for size, times in zip(grid.shape, repeats, strict=True)]
    return grid.args(repeats=repeats, keep=draw(patterns(shape, grid.block)).layout)


repeat = Op(
    "repeat",
    repeat_cases(ORDINARY),
    repeat_oracle,
    classes={
        **edge_classes(repeat_cases),
        "output layout": repeat_cases(IRREGULAR, keep=True),
        **cache_classes(repeat_cases(IRREGULAR)),
    },
    refuses=miscounted(repeat_cases(ORDINARY)),
    exact=["forward"],
    nonfinite=True,
    workload=one_tensor,
    workloads=[
        *sizes(repeats=[2, 1, 1]),
        Workload(
            "small, unprepared", {"shape": [2, 2, 4], "block": 32, "repeats": [2, 1, 1], "caching": "off"}
        ),
    ],
    deep=Deep(DEEP.args(repeats=(1, 1, 3)), ["x", "layout"]),
)


def repeat_interleave_oracle(
    x: Tensor, layout: Tensor, block: int, repeats: int, keep: Tensor | None = None, caching: str = ""
) -> tuple[Tensor, Tensor]:
    result = layout.repeat_interleave(repeats, dim=0)
    if keep is not None:
        result = result & keep
    return pack(unpack(x, layout, block).repeat_interleave(repeats, dim=0), result, block), result


@st.composite
def repeat_interleave_cases(draw: st.DrawFn, source: Grids, keep: bool = False) -> Args:
    grid = draw(source)
    repeats = draw(st.sampled_from([2, 3, 1] if grid.bits.sum() <= 8 else [2, 1]))
    if not keep:
        return grid.args(repeats=repeats)
    batches, rows, columns = grid.shape
    kept = draw(patterns((batches * repeats, rows, columns), grid.block))
    return grid.args(repeats=repeats, keep=kept.layout)


repeat_interleave = Op(
    "repeat_interleave",
    repeat_interleave_cases(ORDINARY),
    repeat_interleave_oracle,
    classes={
        **edge_classes(repeat_interleave_cases),
        "output layout": repeat_interleave_cases(IRREGULAR, keep=True),
        **cache_classes(repeat_interleave_cases(IRREGULAR)),
    },
    refuses=miscounted(repeat_interleave_cases(ORDINARY)),
    exact=["forward"],
    nonfinite=True,
    workload=one_tensor,
    workloads=sizes(repeats=2),
    deep=Deep(DEEP.args(repeats=3), ["x", "layout"]),
)
