"""The ways in which transformers' users prefill Gemma 3, and its RMSNorm."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from harness import Binding, Unsupported, lookup

from .gemma3 import feed_chunk, image_features, new_cache, tiny_gemma
from .tokens import PADDING, PLACEHOLDER, token_ids

binding = Binding(
    "transformers",
    on_host=True,
    focus=[
        "transformers.models.gemma3.modeling_gemma3",
        "transformers.models.gemma3.configuration_gemma3",
        "transformers.cache_utils",
        "transformers.masking_utils",
        "transformers.generation.utils",
    ],
)


def boundaries(prompts: Sequence[str], chunk: int, bidirectional: bool) -> list[int]:
    """transformers leaves the cutting to its caller, who must spare bidirectional images."""
    cuts, length = [0], len(prompts[0])
    while cuts[-1] < length:
        cut = min(cuts[-1] + chunk, length)
        while bidirectional and any(prompt[cut - 1 : cut + 1] == "##" for prompt in prompts):
            cut -= 1
        if cut <= cuts[-1]:
            raise Unsupported("it leaves the chunks' boundaries to its caller")
        cuts.append(cut)
    return cuts


def by_hand(
    model: Any, ids: Tensor, pixels: Tensor, cuts: list[int], bidirectional: bool, cache: str, route: str
) -> Tensor:
    mask, is_image = ids != PADDING, ids == PLACEHOLDER
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    if route == "embeddings":
        embeddings = model.get_input_embeddings()(ids)
        if len(pixels):
            embeddings[is_image] = image_features(model, pixels).flatten(0, 1)
    first_columns = is_image.nonzero()[:: model.config.mm_tokens_per_image, 1]
    state, logits = new_cache(model, cache, len(ids), ids.shape[1] + 1), []
    for start, stop in pairwise(cuts):
        inputs: dict[str, Tensor | None] = {"position_ids": positions[:, start:stop]}
        if route == "embeddings":
            inputs["inputs_embeds"] = embeddings[:, start:stop]
        else:
            own = pixels[(start <= first_columns) & (first_columns < stop)]
            inputs |= {"input_ids": ids[:, start:stop], "pixel_values": own if len(own) else None}
        types = is_image[:, :stop] if bidirectional else None
        logits.append(feed_chunk(model, state, start, mask[:, :stop], types, **inputs))
    return torch.cat(logits, 1)


def processed(ids: Tensor, pixels: Tensor, bidirectional: bool) -> dict[str, Tensor]:
    """What Gemma's processor would hand to the model."""
    inputs = {"input_ids": ids, "attention_mask": (ids != PADDING).long()}
    if bidirectional:
        inputs["token_type_ids"] = (ids == PLACEHOLDER).long()
    return {**inputs, "pixel_values": pixels} if len(pixels) else inputs


def generated(model: Any, inputs: dict[str, Tensor], chunk: int) -> Tensor:
    # Some releases compile each chunk whatever they are told, which takes minutes for no other answer.
    with torch.compiler.set_stance("force_eager"):
        result = model.generate(
            **inputs,
            prefill_chunk_size=chunk,
            max_new_tokens=1,
            do_sample=False,
            pad_token_id=PADDING,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return result.logits[0][:, None]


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
    model, ids = tiny_gemma(weights, window, pixels.shape[-1], eager), token_ids(prompts, weights.device)
    inputs = processed(ids, pixels, bidirectional)
    if route == "whole":
        return lambda: model(**inputs).logits
    if route == "generate":
        if not hasattr(lookup("transformers.GenerationConfig")(), "prefill_chunk_size"):
            raise Unsupported("its generate has no prefill_chunk_size")
        return lambda: generated(model, inputs, chunk)
    cuts = boundaries(prompts, chunk, bidirectional)
    return lambda: by_hand(model, ids, pixels, cuts, bidirectional, cache, route)


@binding.op("rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, form: str = "llama") -> Callable[[], Tensor]:
    norm = lookup("transformers.models.gemma3.modeling_gemma3.Gemma3RMSNorm")(x.shape[-1], eps=eps)
    if weight is None:
        weight = x.new_zeros(x.shape[-1])
    elif form != "gemma":
        weight = weight.float() - 1  # Gemma adds the 1 back in float32, so this rounds nothing away.
    # A Parameter would be a new leaf, and the gradient would not reach the given weight.
    del norm.weight
    norm.weight = weight
    return lambda: norm(x)
