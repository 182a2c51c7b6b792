"""transformers' Gemma 3 with the tiny decoder's weights, and one way to call it on every release."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness import lookup

from .decoder import CHANNELS, EPSILON, HEAD_WIDTH, HEADS, SLIDING, WIDTH, named_weights
from .tokens import ALPHABET, PADDING, PLACEHOLDER


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def tiny_config(window: int, side: int) -> Any:
    text = {
        "vocab_size": len(ALPHABET),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": len(SLIDING),
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD_WIDTH,
        "query_pre_attn_scalar": HEAD_WIDTH,
        "rms_norm_eps": EPSILON,
        "sliding_window": window,
        "sliding_window_pattern": SLIDING.index(False) + 1,
        "pad_token_id": PADDING,
    }
    vision = {
        "hidden_size": WIDTH,
        "num_hidden_layers": 0,
        "num_attention_heads": HEADS,
        "num_channels": CHANNELS,
        "image_size": side,
        "patch_size": 1,
        "layer_norm_eps": EPSILON,
        "vision_use_head": False,
    }
    return lookup("transformers.Gemma3Config")(
        text_config=text, vision_config=vision, mm_tokens_per_image=side**2, image_token_index=PLACEHOLDER
    )


def tiny_gemma(weights: Tensor, window: int, side: int, eager: bool = False) -> Any:
    options = {"attn_implementation": "eager"} if eager else {}
    build = lookup("transformers.AutoModelForImageTextToText").from_config
    model = build(tiny_config(window, side), **options).to(weights.device)
    named = named_weights(weights)
    named["position_embedding.weight"] = named["position_embedding.weight"][: side**2]
    named["lm_head.weight"] = named["embed_tokens.weight"]
    # Not `model.to(dtype)`, which would round the rotary frequencies; loading a checkpoint does not.
    for path, parameter in model.named_parameters():
        (name,) = (name for name in named if f".{path}".endswith(f".{name}"))
        parameter.data = named[name].clone()
    return model.eval().requires_grad_(False)


def new_cache(model: Any, kind: str, batch: int, slots: int) -> Any:
    config = model.config.text_config
    if kind == "dynamic":
        dynamic = lookup("transformers.DynamicCache")
        return dynamic(config=config) if takes(dynamic, "config") else dynamic()
    static = lookup("transformers.StaticCache")
    if takes(static, "config") and not takes(static, "max_batch_size"):
        return static(config=config, max_cache_len=slots)
    # Until StaticCache learnt about sliding layers, Gemma's static cache was a class of its own.
    return lookup("transformers.HybridCache")(
        config=config, max_batch_size=batch, max_cache_len=slots, device=model.device, dtype=model.dtype
    )


def image_features(model: Any, pixels: Tensor) -> Tensor:
    features = getattr(model, "model", model).get_image_features(pixels)
    return getattr(features, "pooler_output", features)


def feed_chunk(
    model: Any, cache: Any, start: int, mask: Tensor, is_image: Tensor | None, **inputs: Tensor | None
) -> Tensor:
    """The logits of the chunk at `start`. `mask` and `is_image` cover the prompts up to its end."""
    if takes(model.forward, "cache_position"):
        inputs["cache_position"] = torch.arange(start, mask.shape[1], device=mask.device)
    if is_image is not None:
        # Releases that build the mask in this method want token types for the chunk alone.
        own_mask = hasattr(getattr(model, "model", model), "_update_causal_mask")
        inputs["token_type_ids"] = is_image[:, start if own_mask else 0 :].long()
    inputs["cache" if takes(model.forward, "cache") else "past_key_values"] = cache
    return model(attention_mask=mask.long(), use_cache=True, **inputs).logits
