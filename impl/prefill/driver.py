"""Feeds a batch of prompts to any model step, a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from impl.prefill.boundaries import plan_boundaries
from impl.prefill.merge import first_cursor, merge_image_embeddings
from impl.prefill.table import image_table

Cache = TypeVar("Cache")


@dataclass(frozen=True)
class Chunk:
    """What a step is given. Every tensor starts with (batch, columns)."""

    embeddings: Tensor
    """Text and images, merged."""
    positions: Tensor
    """How many real tokens of its row come before each token; 0 on padding."""
    mask: Tensor
    """False on padding, be it the prompt's or the chunk's."""
    is_image: Tensor
    start: int
    stop: int
    """The chunk holds the prompts' columns `start:stop`, and padding after them."""


Step = Callable[[Chunk, Cache], tuple[Tensor, Cache]]
"""Returns a (batch, columns, ...) output, and the cache for the next chunk."""


def chunked_prefill(
    step: Step[Cache],
    cache: Cache,
    ids: Tensor,
    images: Tensor | Sequence[Tensor | None] | None = None,
    *,
    embed: Callable[[Tensor], Tensor],
    image_token: int,
    chunk_size: int,
    bidirectional: bool,
    mask: Tensor | None = None,
    pad: Literal["last", "all", "none"] = "last",
) -> tuple[Tensor, Cache]:
    """The step's outputs for all columns of the (batch, length) `ids`, and the cache after the last chunk.

    `images` holds the embeddings in reading order, as (image tokens, width) or (images, tokens, width):
    one tensor for the batch, or one for each row. `embed` looks up text, and gets id 0 in place of
    placeholders and padding. `bidirectional` says whether an image's tokens attend to its later ones.
    `mask` is zero on padding, where the outputs mean nothing.

    `pad` names the chunks that are filled up to `chunk_size`. One that ends early to spare an image is
    filled only by "all", since a step that measures its window in cache slots would count the filling.

    Values reach the host only before the first chunk, to check the placeholders and plan the boundaries.
    """
    _check(ids, mask, pad)
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    is_image = (ids == image_token) & real
    table = image_table(images, is_image.sum(1).tolist())
    boundaries = plan_boundaries(is_image, chunk_size, bidirectional=bidirectional)
    text_ids = ids.masked_fill(is_image | ~real, 0)
    positions = (real.cumsum(1) - 1) * real
    cursor, outputs = first_cursor(is_image), []
    for start, stop in pairwise(boundaries):
        filled = pad == "all" or (pad == "last" and stop == boundaries[-1])
        columns = chunk_size if filled else stop - start
        chunk_ids, chunk_positions, chunk_mask, chunk_is_image = (
            functional.pad(whole[:, start:stop], (0, columns - (stop - start)))
            for whole in (text_ids, positions, real, is_image)
        )
        embeddings = embed(chunk_ids)
        if table is not None:
            embeddings, cursor = merge_image_embeddings(embeddings, chunk_is_image, table, cursor)
        chunk = Chunk(embeddings, chunk_positions, chunk_mask, chunk_is_image, start, stop)
        output, cache = step(chunk, cache)
        if output.shape[:2] != chunk_ids.shape:
            raise ValueError(
                f"step returned shape {list(output.shape)} for a chunk of {list(chunk_ids.shape)}; "
                "its output must start with (batch, columns)"
            )
        # A step that replays a CUDA graph returns the same buffer every time.
        outputs.append(output[:, : stop - start].clone())
    return torch.cat(outputs, 1), cache


def _check(ids: Tensor, mask: Tensor | None, pad: str) -> None:
    if ids.dim() != 2 or not ids.numel():
        raise ValueError(f"ids has shape {list(ids.shape)}; give (batch, length), with at least one token")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids is {ids.dtype}; give int32 or int64")
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"mask has shape {list(mask.shape)}; give the shape of ids, {list(ids.shape)}")
    if pad not in ("last", "all", "none"):
        raise ValueError(f"pad={pad!r}: give 'last', 'all' or 'none'")
