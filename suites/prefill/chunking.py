"""The op `chunked_prefill`: the logits of a batch fed in chunks are those of each row alone, fed whole."""

from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Op, Workload

from .decoder import SLIDING, Weights, attention, decode, embed_images, embed_text, named_weights
from .prompts import (
    across_a_boundary,
    arguments,
    image_longer_than_a_chunk,
    inside_chunks,
    mismatched,
    spelt,
    token_by_token,
)
from .tokens import ALPHABET, PADDING, PLACEHOLDER, token_ids


def row_alone(ids: Tensor, images: Tensor, weights: Weights, window: int, bidirectional: bool) -> Tensor:
    """The logits of one unpadded prompt."""
    is_image = ids == PLACEHOLDER
    x = embed_text(ids, weights)
    x[is_image] = images
    positions = torch.arange(len(ids), device=ids.device)
    behind = positions[:, None] - positions
    text_so_far = (~is_image).cumsum(0)
    same_image = is_image[:, None] & is_image & (text_so_far[:, None] == text_so_far)
    visible = (behind >= 0) | (same_image & bidirectional)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, visible & (behind < window) if SLIDING[layer] else visible)

    return decode(x[None], positions[None], weights, attend)[0]


def whole_prompts(
    prompts: Sequence[str],
    chunk: int,
    window: int,
    pixels: Tensor,
    weights: Tensor,
    bidirectional: bool = True,
    cache: str = "dynamic",
    route: str = "embeddings",
    eager: bool = False,
) -> Tensor:
    """Logits, unspecified on padding. `chunk`, `cache`, `route` and `eager` must not change them.

    `route` is how a package is fed: "embeddings" (chunks that the caller has merged), "pixels" (chunks
    of ids, each with its own images), "whole", or "generate", which shows the last column alone.
    """
    named, ids = named_weights(weights), token_ids(prompts, weights.device)
    images = embed_images(pixels, named).flatten(0, 1).split([prompt.count("#") for prompt in prompts])
    logits = weights.new_full((*ids.shape, len(ALPHABET)), torch.nan)
    for row, real in enumerate(ids != PADDING):
        if real.any():
            logits[row, real] = row_alone(ids[row, real], images[row], named, window, bidirectional)
    return logits[:, -1:] if route == "generate" else logits


def long_prompts(batch: int, chunks: int, chunk: int) -> Args:
    """Every row has one image, in the first chunk, which all releases get right."""
    return arguments([spelt(row, chunks * chunk, [row % 4], 4) for row in range(batch)], chunk, 2, 2 * chunk)


chunked_prefill = Op(
    "chunked_prefill",
    inside_chunks([1, 0]),
    whole_prompts,
    classes={
        "text only": inside_chunks([0, 0, 0]),
        "several images": inside_chunks([2, 0]),
        "an image in a later chunk": inside_chunks([0, 1]) | inside_chunks([0, 0, 1, 0]),
        "a later chunk given its pixels": inside_chunks([0, 1], route="pixels"),
        "a chunk beyond the window given its pixels": inside_chunks(
            [1, 0, 1], chunk_is="below", route="pixels"
        ),
        "a boundary moved off an image": across_a_boundary(bidirectional=True),
        "a causal image across chunks": across_a_boundary(bidirectional=False),
        "a text chunk between causal images": inside_chunks([1, 0, 1], bidirectional=False),
        "rows with different images": inside_chunks([1, 0], [0, 0], [2, 0]),
        "rows with images in different chunks": inside_chunks([1, 0, 1], [0, 0, 0], [0, 1, 0]),
        "chunks of one token": token_by_token(),
        "chunks below the window": inside_chunks([1, 0, 0], chunk_is="below"),
        "chunks at the window": inside_chunks([1, 0, 0], chunk_is="at"),
        "chunks above the window": inside_chunks([1, 0, 0], chunk_is="above"),
        "left padding": inside_chunks([0, 0], [1, 0], padding=["left"]),
        "right padding": inside_chunks([0, 0], [1, 0], padding=["right"]),
        "padded rows beyond the window": inside_chunks(
            [0, 0, 0], [1, 0, 0], chunk_is="below", padding=["left", "right"]
        ),
        "a static cache": inside_chunks([1, 0], cache="static"),
        "a static cache beyond the window": st.one_of(
            [inside_chunks([0, 0, 0], chunk_is=size, cache="static") for size in ("below", "at", "above")]
        ),
        "eager attention": inside_chunks([1, 0], eager=True),
        "whole prompts": inside_chunks([1, 1], [0, 0], padding=["left"], route="whole"),
        "whole prompts beyond the window": inside_chunks([1, 0, 1], chunk_is="below", route="whole"),
        "generate on text": inside_chunks([0, 0], route="generate"),
        "generate beyond the window": inside_chunks([0, 0, 0], chunk_is="below", route="generate"),
        "generate on left padding": inside_chunks([0, 0], [0, 0], padding=["left"], route="generate"),
        "generate on an image in the first chunk": inside_chunks([1, 0], route="generate"),
        "generate on an image after the first chunk": inside_chunks([0, 1], route="generate"),
    },
    refuses={
        "more placeholders than embeddings": mismatched(-1),
        "more embeddings than placeholders": mismatched(1),
        "a bidirectional image longer than a chunk": image_longer_than_a_chunk(),
    },
    workload=long_prompts,
    workloads=[
        Workload("2 x 64 in chunks of 16", {"batch": 2, "chunks": 4, "chunk": 16}),
        Workload("8 x 2048 in chunks of 256", {"batch": 8, "chunks": 8, "chunk": 256}, large=True),
    ],
)
