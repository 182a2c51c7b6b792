"""Rotary position embeddings of queries and keys.

`layout` orders the batch, the heads, the tokens and a head's values. `cos` and `sin` hold each angle once, as
(..., positions, pairs). The rotation is linear in them, so any values will do, and random ones differ most.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Data, Deep, Floats, Op, Workload

from ..norms.inputs import Cases, wide

LAYOUTS = ("bhtd", "bthd", "tbhd")
# Kernels are compiled for each number of heads and each width, so the classes share a few.
SIZES: list[Args] = [
    {"batch": 2, "length": 5, "heads": (3, 1), "width": 12, "layout": "bhtd"},
    {"batch": 3, "length": 4, "heads": (2, 2), "width": 32, "layout": "bthd"},
    {"batch": 2, "length": 17, "heads": (6, 3), "width": 20, "layout": "tbhd"},
]


def positions_of(
    batch: int, length: int, offsets: int | Tensor, cu_seqlens: Tensor | None
) -> list[list[int]]:
    """Of each token, by row of the batch."""
    lengths = [length] * batch if cu_seqlens is None else cu_seqlens.diff().tolist()
    starts = [offsets] * len(lengths) if isinstance(offsets, int) else offsets.tolist()
    sequences = [list(range(start, start + count)) for start, count in zip(starts, lengths, strict=True)]
    return sequences if cu_seqlens is None else [list(itertools.chain(*sequences))]


def rope_oracle(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str,
    interleaved: bool = False,
    offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    **how: Any,
) -> tuple[Tensor, Tensor]:
    batch = q.shape[layout.index("b")]
    length = q.shape[layout.index("t")]
    pairs = cos.shape[-1]
    positions = torch.tensor(
        positions_of(batch, length, offsets, cu_seqlens), dtype=torch.int64, device=q.device
    )

    def at_each_token(table: Tensor) -> Tensor:
        by_sequence = wide(table)[None].flatten(0, -3).expand(batch, -1, -1)
        return by_sequence.gather(1, positions[..., None].expand(-1, -1, pairs))[:, None]

    c = at_each_token(cos)
    s = at_each_token(sin)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)

    def rotated(given: Tensor) -> Tensor:
        x = torch.einsum(f"{layout}->bhtd", wide(given))
        y = x.clone()
        y[..., first] = x[..., first] * c - x[..., second] * s
        y[..., second] = x[..., first] * s + x[..., second] * c
        return torch.einsum(f"bhtd->{layout}", y).to(given.dtype)

    return rotated(q), rotated(k)


def tables(*shape: int) -> Args:
    return {name: Floats(shape, grad=False, std=0.7, extremes=False) for name in ("cos", "sin")}


def rope_args(batch: int, length: int, heads: tuple[int, int], width: int, layout: str) -> Args:
    args: Args = {}
    for name, count in zip("qk", heads, strict=True):
        sizes = {"b": batch, "h": count, "t": length, "d": width}
        args[name] = Floats([sizes[dim] for dim in layout])
    return {**args, **tables(1, length, width // 2), "layout": layout}


@st.composite
def cases(draw: st.DrawFn, /, table: str = "", sizes: Args | None = None, **options: Any) -> Args:
    """`table` names another shape for cos and sin, and `sizes` fixes some of the arguments of `rope_args`."""
    chosen = {**draw(st.sampled_from(SIZES)), **(sizes or {})}
    batch = chosen["batch"]
    length = chosen["length"]
    pairs = chosen["width"] // 2
    shapes = {
        "": (1, length, pairs),
        "2-D": (length, pairs),
        "for each sequence": (batch, length, pairs),
        "4-D": (batch, 1, length, pairs),
        "partial": (1, length, pairs - 1),
        "partial, for each sequence": (batch, length, pairs // 2),
        "long": (1, length + 6, pairs),
        "long and partial": (1, length + 6, pairs - 1),
        "short": (1, length - 1, pairs),
        "too wide": (1, length, pairs + 1),
    }
    return {**rope_args(**chosen), **tables(*shapes[table]), **options}


def packed(table: str, **options: Any) -> Cases:
    """Three sequences in a batch of one, of which one has a single token."""
    return cases(table, {"batch": 1, "length": 9}, cu_seqlens=Data([0, 3, 4, 9], "int32"), **options)


def in_dtypes(given: Cases, heads: str, angles: str) -> Cases:
    dtypes = {"q": heads, "k": heads, "cos": angles, "sin": angles}
    return given.map(
        lambda args: args | {name: replace(args[name], dtype=dtypes[name], extremes=False) for name in dtypes}
    )


rope = Op(
    "rope",
    st.one_of([cases(sizes={"layout": layout}) for layout in LAYOUTS]),
    rope_oracle,
    classes={
        "other sizes": st.builds(
            rope_args,
            batch=st.integers(1, 3),
            length=st.integers(2, 20),
            heads=st.tuples(st.integers(1, 9), st.integers(1, 4)),
            width=st.integers(1, 65).map(lambda pairs: 2 * pairs),
            layout=st.sampled_from(LAYOUTS),
        ),
        "cos and sin for each sequence": cases("for each sequence"),
        "2-D cos and sin": cases("2-D"),
        "4-D cos and sin": cases("4-D"),
        "cos and sin with each angle once": cases(repeat_angles=False),
        "float32 cos and sin for bfloat16 heads": in_dtypes(cases(), "bfloat16", "float32"),
        "part of each head": cases("partial"),
        "part of each head, for each sequence": cases("partial, for each sequence", repeat_angles=False),
        "interleaved pairs": cases(interleaved=True),
        "interleaved pairs of wide heads": st.just(
            {**rope_args(2, 3, (3, 1), 200, "bthd"), "interleaved": True}
        ),
        "interleaved pairs in bfloat16": in_dtypes(cases(interleaved=True), "bfloat16", "bfloat16"),
        "interleaved pairs, for each sequence": cases("for each sequence", interleaved=True),
        "an offset": cases("long", offsets=5),
        "an offset for each sequence": cases("long", {"batch": 3}, offsets=Data([6, 0, 2])),
        "packed sequences": packed(""),
        "in place": cases(sizes={"layout": "bthd"}, in_place=True),
        "packed, interleaved, partial and offset": packed(
            "long and partial", interleaved=True, offsets=Data([2, 0, 6], "int32")
        ),
        "one sequence": cases(sizes={"batch": 1}),
        "one token": cases(sizes={"length": 1}),
        "no tokens": cases(sizes={"length": 0}),
        "hundreds of tokens": st.just(rope_args(2, 300, (3, 1), 12, "bhtd")),
        "more key heads than query heads": st.just(rope_args(2, 5, (2, 5), 12, "bhtd")),
        "many wide heads": st.just(rope_args(2, 2, (33, 8), 256, "bthd")),
    },
    refuses={
        "too few positions": cases("short"),
        "more pairs than a head has": cases("too wide", repeat_angles=False),
    },
    overwrites=["q", "k"],
    workload=lambda batch, length, heads, width: rope_args(batch, length, tuple(heads), width, "bthd"),
    workloads=[
        Workload("small", {"batch": 2, "length": 16, "heads": [4, 2], "width": 32}),
        Workload(
            "large",
            {"batch": 8, "length": 4096, "heads": [32, 8], "width": 128},
            dtype="bfloat16",
            large=True,
        ),
    ],
    deep=Deep(rope_args(3, 5, (7, 1), 126, "bthd"), ["q", "k"]),
)
