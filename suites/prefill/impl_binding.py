"""How `impl` spells the ops. Its driver takes any model, and here gets the tiny decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from harness import Binding, lookup

from .cached_decoder import decode_chunk, empty_cache
from .decoder import embed_images, embed_text, named_weights
from .tokens import PADDING, PLACEHOLDER, token_ids

binding = Binding("impl", module="impl")


@binding.op("merge_image_embeddings")
def merge_image_embeddings(
    text: Tensor, is_image: Tensor, images: Tensor, cursor: Tensor
) -> Callable[[], Any]:
    merge = lookup("impl.prefill.merge_image_embeddings")
    return lambda: dict(zip(("embeddings", "cursor"), merge(text, is_image, images, cursor), strict=True))


@binding.op("chunked_prefill")
def chunked_prefill(
    prompts: Sequence[str],
    chunk: int,
    window: int,
    pixels: Tensor,
    weights: Tensor,
    bidirectional: bool = True,
    cache: str = "dynamic",
    route: str = "embeddings",
    eager: bool = False,
) -> Callable[[], Tensor]:
    drive = lookup("impl.prefill.chunked_prefill")
    named, ids = named_weights(weights), token_ids(prompts, weights.device)
    batch, length = ids.shape
    chunk = length if route == "whole" else chunk

    def run() -> Tensor:
        logits, _ = drive(
            partial(decode_chunk, weights=named, window=window, bidirectional=bidirectional),
            empty_cache(batch, length + chunk if cache == "static" else 0, weights),
            ids,
            embed_images(pixels, named),
            embed=partial(embed_text, weights=named),
            image_token=PLACEHOLDER,
            chunk_size=chunk,
            bidirectional=bidirectional,
            mask=ids != PADDING,
            pad="all" if cache == "static" else "last",
        )
        return logits[:, -1:] if route == "generate" else logits

    return run
