"""Strategies for `chunked_prefill`. Each places its images and padding by construction."""

from collections.abc import Sequence
from typing import Any, Literal

from hypothesis import strategies as st

from harness import Args, Floats

from .decoder import CHANNELS, weight_count
from .tokens import LETTERS

WIDE_WINDOW = 128
"""Longer than any prompt drawn here."""


def spelt(row: int, length: int, starts: Sequence[int], tokens: int, left: int = 0, right: int = 0) -> str:
    """Text that differs by row and column, with an image at each of `starts` and padding at the ends."""
    return "".join(
        "#"
        if any(start <= column < start + tokens for start in starts)
        else LETTERS[(column + 5 * row) % len(LETTERS)]
        for column in range(left, length - right)
    ).join(["." * left, "." * right])


def arguments(prompts: list[str], chunk: int, side: int, window: int = WIDE_WINDOW, **options: Any) -> Args:
    images = "".join(prompts).count("#") // side**2
    return {
        "prompts": prompts,
        "chunk": chunk,
        "window": window,
        **options,
        "pixels": Floats((images, CHANNELS, side, side), grad=False),
        # At this spread each layer adds about as much as it was given, so no token's effect fades.
        "weights": Floats((weight_count(),), std=0.25, grad=False, extremes=False, strided=False),
    }


def image_starts(draw: st.DrawFn, counts: Sequence[int], chunk: int, tokens: int) -> list[int]:
    """So many images inside each chunk, with text between any two."""
    starts: list[int] = []
    for number, count in enumerate(counts):
        for remaining in range(count, 0, -1):
            earliest = max(number * chunk, starts[-1] + tokens + 1 if starts else 0)
            starts.append(draw(st.integers(earliest, (number + 1) * chunk - remaining * (tokens + 1) + 1)))
    return starts


@st.composite
def inside_chunks(
    draw: st.DrawFn,
    /,
    *rows: Sequence[int],
    chunk_is: Literal["below", "at", "above"] | None = None,
    padding: Sequence[str] = (),
    **options: Any,
) -> Args:
    """Prompts in which no multiple of the chunk size cuts an image.

    Each of `rows` gives the number of images in each chunk. `chunk_is` relates the chunk to a window that
    the prompt outgrows. `padding` names the sides, and needs a row without images to be sure of room.
    """
    side = draw(st.sampled_from([2, 3]))
    tokens = side**2
    least = max(max(row) * (tokens + 1) if sum(row) > 1 else sum(row) * tokens for row in rows)
    chunk = max(least, 2) + (chunk_is == "above") + draw(st.integers(0, 4))
    window = WIDE_WINDOW
    if chunk_is:
        # No window is shorter than an image: releases differ on whether it then cuts into the image.
        shortest = tokens if least else 2
        bounds = {"below": (chunk + 1, 2 * chunk - 1), "at": (chunk, chunk), "above": (shortest, chunk - 1)}
        window = draw(st.integers(*bounds[chunk_is]))
    starts = [image_starts(draw, row, chunk, tokens) for row in rows]
    ends = [each[-1] + tokens if each else 0 for each in starts]
    chunks = len(rows[0])
    length = draw(st.integers(max((chunks - 1) * chunk + 1, *ends), chunks * chunk))
    if options.get("route") == "generate":
        length += 1  # It may keep the last token for a step of its own, so that one must be text.
    prompts = []
    for row, (own, end) in enumerate(zip(starts, ends, strict=True)):
        left = right = 0
        if "left" in padding:
            left = draw(st.integers(0, own[0]) if own else st.integers(1, length - len(padding)))
        if "right" in padding:
            right = draw(st.integers(0, length - end) if own else st.integers(1, length - left - 1))
        prompts.append(spelt(row, length, own, tokens, left, right))
    return arguments(prompts, chunk, side, window, **options)


@st.composite
def across_a_boundary(draw: st.DrawFn, bidirectional: bool) -> Args:
    """An image with tokens on both sides of the first multiple of the chunk size."""
    side = draw(st.sampled_from([2, 3]))
    tokens = side**2
    chunk = draw(st.integers(tokens if bidirectional else 1, tokens + 3))
    start = draw(st.integers(max(chunk - tokens + 1, 0), chunk - 1))
    prompt = spelt(0, start + tokens + draw(st.integers(0, 4)), [start], tokens)
    return arguments([prompt], chunk, side, bidirectional=bidirectional)


@st.composite
def token_by_token(draw: st.DrawFn) -> Args:
    window = draw(st.integers(2, 4))
    return arguments([spelt(0, window + draw(st.integers(1, 4)), [], 0)], 1, 2, window)


@st.composite
def image_longer_than_a_chunk(draw: st.DrawFn) -> Args:
    start = draw(st.integers(0, 4))
    return arguments([spelt(0, start + 5, [start], 4)], draw(st.integers(1, 3)), 2)


@st.composite
def mismatched(draw: st.DrawFn, surplus: int) -> Args:
    """Two images' placeholders, and `surplus` more images than that."""
    args = draw(inside_chunks([2], route="whole"))
    images, *shape = args["pixels"].shape
    return {**args, "pixels": Floats((images + surplus, *shape), grad=False)}
