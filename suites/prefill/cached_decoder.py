"""The tiny decoder as a step with a cache: the model that `impl`'s driver is given."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .decoder import HEAD_WIDTH, SLIDING, Weights, attention, decode


@dataclass(frozen=True)
class Slots:
    """Every tensor is (batch, 1, slot, ...). A static cache starts with all its slots; others grow."""

    positions: Tensor
    real: Tensor
    keys_and_values: tuple[Tensor, ...]


def empty_cache(batch: int, slots: int, like: Tensor) -> Slots:
    return Slots(
        like.new_zeros(batch, 1, slots, dtype=torch.int64),
        like.new_zeros(batch, 1, slots, dtype=torch.bool),
        tuple(like.new_zeros(batch, 1, slots, 2 * HEAD_WIDTH) for _ in SLIDING),
    )


def written(slots: Tensor, new: Tensor, start: int) -> Tensor:
    """A chunk goes to its first column's slot, over whatever filled up the chunk before it."""
    return torch.cat([slots[:, :, :start], new, slots[:, :, start + new.shape[2] :]], 2)


def decode_chunk(
    chunk: Any, cache: Slots, weights: Weights, window: int, bidirectional: bool
) -> tuple[Tensor, Slots]:
    positions = written(cache.positions, chunk.positions[:, None], chunk.start)
    real = written(cache.real, chunk.mask[:, None], chunk.start)
    behind = chunk.positions[:, None, :, None] - positions[:, :, None]
    ahead = torch.zeros_like(behind, dtype=torch.bool)
    if bidirectional:
        image = (~chunk.is_image).cumsum(1).masked_fill(~chunk.is_image, -1)
        same_image = (image[:, :, None] == image[:, None]) & chunk.is_image[:, None]
        ahead[:, 0, :, chunk.start : chunk.start + image.shape[1]] = same_image
    stored = []

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        stored.append(written(cache.keys_and_values[layer], torch.cat([k, v], -1), chunk.start))
        visible = real[:, :, None] & ((behind >= 0) | ahead)
        if SLIDING[layer]:
            visible &= behind < window
        keys, values = stored[layer].chunk(2, -1)
        # Padding sees everything: seeing nothing would put NaN in the cache.
        return attention(q, keys, values, visible | ~chunk.mask[:, None, :, None])

    logits = decode(chunk.embeddings, chunk.positions, weights, attend)
    return logits, Slots(positions, real, tuple(stored))
