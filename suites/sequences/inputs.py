"""The sizes that the sequence ops share, and how a case is put together from sizes and options.

Kernels are compiled for each count of heads, head size and set of options, but seldom for each length.
So cases vary the length freely, and change the other sizes only in the classes that are about them.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from harness import Args, Data, Floats

Cases = st.SearchStrategy[Args]


@dataclass(frozen=True)
class Sizes:
    """The defaults all differ, so that no size can stand in for another."""

    length: int
    batch: int = 2
    heads: int = 3
    """Those of the keys."""
    group: int = 1
    """How many heads of the output share a head of the keys."""
    key: int = 16
    value: int = 32
    channels: int = 24
    taps: int = 4
    """These two are a convolution's."""
    lengths: tuple[int, ...] = ()
    """Those of a ragged batch's sequences."""
    index_dtype: str = "int64"

    @property
    def sequences(self) -> int:
        return len(self.lengths) or self.batch

    @property
    def tokens(self) -> tuple[int, int]:
        return self.batch, self.length

    @property
    def output_heads(self) -> int:
        return self.heads * self.group


Option = Callable[[Sizes], Args]
"""Some of an op's arguments, at these sizes."""


def packed(*lengths: int, padding: int = 0, **others: Any) -> Sizes:
    return Sizes(sum(lengths) + padding, batch=1, lengths=lengths, **others)


def resized(sizes: Sequence[Sizes], **changes: Any) -> list[Sizes]:
    return [replace(each, **changes) for each in sizes]


# Chunks and tiles hold 16 to 128 tokens. A class gets two cases by default, so most lists have two entries.
ORDINARY = [Sizes(length) for length in (5, 37, 66, 70, 75)]
SEVERAL_CHUNKS = [Sizes(67), Sizes(133)]
SHORT = [Sizes(1), Sizes(2)]
RAGGED = [packed(5, 67), packed(64, 1, 131, 18, index_dtype="int32")]
EMPTY_SEQUENCES = [packed(5, 0, 66), packed(0, 65, 3, 0)]
PADDED = [packed(5, 66, padding=3), packed(37, 2, padding=70)]
LENGTHS = {
    "one or two tokens": SHORT,
    "whole chunks": [Sizes(64), Sizes(128)],
    "one token past a chunk": [Sizes(65), Sizes(129)],
    "one token short of a chunk": [Sizes(63), Sizes(127)],
    "less than half a chunk": [Sizes(16), Sizes(31)],
    "five chunks": [Sizes(261)],
    "a ragged batch": RAGGED,
    "a ragged batch with empty sequences": EMPTY_SEQUENCES,
    "a ragged batch with padding": PADDED,
}
GROUPED = resized(SEVERAL_CHUNKS, heads=2, group=3)


def arguments(sizes: Sizes, *options: Option) -> Args:
    """A later option replaces what an earlier one gave."""
    args: Args = {}
    if sizes.lengths:
        args["cu_seqlens"] = Data([0, *itertools.accumulate(sizes.lengths)], sizes.index_dtype)
    for option in options:
        args |= option(sizes)
    return args


def cases(sizes: Sequence[Sizes], *options: Option) -> Cases:
    return st.sampled_from(sizes).map(lambda each: arguments(each, *options))


def mixed(sizes: Sequence[Sizes], required: Option, *choices: Sequence[Option]) -> Cases:
    """With one option, or none, out of each of these lists."""
    drawn = st.tuples(*(st.sampled_from([*choice, setting()]) for choice in choices))
    return drawn.flatmap(lambda options: cases(sizes, required, *options))


def setting(**values: Any) -> Option:
    return lambda _: values


def hint(**values: Any) -> Option:
    """Hints say how to compute a result, and must not change it. The oracles ignore them."""
    return setting(hints=values)


def log_gate(*shape: int, strength: float = 0.1) -> Floats:
    """The logarithm of a decay. Zero is 6 deviations away, since kernels may count on its sign."""
    return Floats(shape, mean=-strength, std=strength / 6, extremes=False)


def gate(sizes: Sizes, strength: float = 0.1) -> Args:
    return {"gate": log_gate(*sizes.tokens, sizes.output_heads, strength=strength)}


def weak_gate(sizes: Sizes) -> Args:
    """The first token still counts several chunks later."""
    return gate(sizes, 0.005)


def strong_gate(sizes: Sizes) -> Args:
    """The inverse of a chunk's decay overflows float32."""
    return gate(sizes, 3.0)


def in_dtype(strategy: Cases, dtype: str, float32: Sequence[str] = ()) -> Cases:
    """With every tensor fixed in one dtype, but for those named and those that have their own."""

    def fixed(name: str, value: Any) -> Any:
        if not isinstance(value, Floats) or value.dtype:
            return value
        return replace(value, dtype="float32" if name in float32 else dtype)

    return strategy.map(lambda args: {name: fixed(name, value) for name, value in args.items()})


def with_head_sizes(*options: Option) -> dict[str, Cases]:
    """Wide heads are in float16, since tiles that wide do not fit a card's shared memory in float32."""
    wide_keys = [Sizes(67, heads=2, key=136, value=16)]
    return {
        "one sequence of one head": cases([Sizes(67, batch=1, heads=1, key=64, value=64)], *options),
        "head sizes that are no powers of two": cases([Sizes(67, key=24, value=10)], *options),
        "wide keys": in_dtype(cases(wide_keys, *options), "float16"),
        "wide values": in_dtype(cases([Sizes(37, heads=2, value=128)], *options), "float16"),
        "values wider than any tile": in_dtype(cases([Sizes(67, heads=1, value=264)], *options), "float16"),
    }


def forward_only(strategy: Cases) -> Cases:
    """For what packages offer for inference alone."""

    def constant(value: Any) -> Any:
        return replace(value, grad=False) if isinstance(value, Floats) else value

    return strategy.map(lambda args: {name: constant(value) for name, value in args.items()})


def at(option: Option, **changes: Any) -> Option:
    """An option at other sizes than the rest of the call, which makes the call invalid."""
    return lambda sizes: option(replace(sizes, **changes))


TWO_RAGGED_ROWS = [Sizes(37, lengths=(5, 32))]
