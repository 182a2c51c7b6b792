"""A tiny decoder of Gemma 3's design, in plain torch. Its weights are cut from one flat random vector."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .tokens import ALPHABET

WIDTH = 16
HEADS = 2
HEAD_WIDTH = 8
CHANNELS = 3
MOST_IMAGE_TOKENS = 9
EPSILON = 1e-6
SLIDING = (True, False, True)
"""By layer. One layer follows each kind, so that a fault in either also reaches the last token."""

Weights = dict[str, Tensor]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Attention of one layer: its number, then queries, keys and values as (batch, head, column, width)."""


def weight_shapes() -> dict[str, tuple[int, ...]]:
    """By the ends of the names that Gemma 3's checkpoints use."""
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.k_proj": (HEAD_WIDTH, WIDTH),
        "self_attn.v_proj": (HEAD_WIDTH, WIDTH),
        "self_attn.q_norm": (HEAD_WIDTH,),
        "self_attn.k_norm": (HEAD_WIDTH,),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
        "post_attention_layernorm": (WIDTH,),
        "pre_feedforward_layernorm": (WIDTH,),
        "mlp.gate_proj": (WIDTH, WIDTH),
        "mlp.up_proj": (WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, WIDTH),
        "post_feedforward_layernorm": (WIDTH,),
    }
    return {
        "patch_embedding.weight": (WIDTH, CHANNELS, 1, 1),
        "patch_embedding.bias": (WIDTH,),
        "position_embedding.weight": (MOST_IMAGE_TOKENS, WIDTH),
        "post_layernorm.weight": (WIDTH,),
        "post_layernorm.bias": (WIDTH,),
        "mm_soft_emb_norm.weight": (WIDTH,),
        "mm_input_projection_weight": (WIDTH, WIDTH),
        "embed_tokens.weight": (len(ALPHABET), WIDTH),
        **{f"layers.{n}.{name}.weight": shape for n in range(len(SLIDING)) for name, shape in layer.items()},
        "norm.weight": (WIDTH,),
    }


def weight_count() -> int:
    return sum(map(math.prod, weight_shapes().values()))


def named_weights(flat: Tensor) -> Weights:
    shapes = weight_shapes()
    parts = flat.split([math.prod(shape) for shape in shapes.values()])
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def normalised(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * (1 + weight)


def rotated(x: Tensor, positions: Tensor, base: float) -> Tensor:
    exponents = torch.arange(0, HEAD_WIDTH, 2, dtype=torch.float64, device=x.device) / HEAD_WIDTH
    angles = positions[:, None, :, None] / base**exponents
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def embed_text(ids: Tensor, weights: Weights) -> Tensor:
    return weights["embed_tokens.weight"][ids] * math.sqrt(WIDTH)


def embed_images(pixels: Tensor, weights: Weights) -> Tensor:
    """(images, channels, side, side) to (images, tokens, width), by a vision tower with no layers."""
    x = pixels.flatten(2).mT @ weights["patch_embedding.weight"].flatten(1).T
    x = x + weights["patch_embedding.bias"] + weights["position_embedding.weight"][: x.shape[1]]
    x = functional.layer_norm(
        x, [WIDTH], weights["post_layernorm.weight"], weights["post_layernorm.bias"], EPSILON
    )
    return normalised(x, weights["mm_soft_emb_norm.weight"]) @ weights["mm_input_projection_weight"]


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(HEAD_WIDTH)).masked_fill(~visible, -math.inf).softmax(-1) @ v


def decoder_layer(x: Tensor, positions: Tensor, weights: Weights, layer: int, attend: Attend) -> Tensor:
    def weight(name: str) -> Tensor:
        return weights[f"layers.{layer}.{name}.weight"]

    y = normalised(x, weight("input_layernorm"))
    q, k, v = (
        (y @ weight(f"self_attn.{name}_proj").T).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        for name in "qkv"
    )
    base = 1e4 if SLIDING[layer] else 1e6
    q = rotated(normalised(q, weight("self_attn.q_norm")), positions, base)
    k = rotated(normalised(k, weight("self_attn.k_norm")), positions, base)
    y = attend(layer, q, k, v).transpose(1, 2).flatten(2) @ weight("self_attn.o_proj").T
    x = x + normalised(y, weight("post_attention_layernorm"))
    y = normalised(x, weight("pre_feedforward_layernorm"))
    y = functional.gelu(y @ weight("mlp.gate_proj").T, approximate="tanh") * (y @ weight("mlp.up_proj").T)
    return x + normalised(y @ weight("mlp.down_proj").T, weight("post_feedforward_layernorm"))


def decode(x: Tensor, positions: Tensor, weights: Weights, attend: Attend) -> Tensor:
    """(batch, columns, width) embeddings to logits."""
    for layer in range(len(SLIDING)):
        x = decoder_layer(x, positions, weights, layer, attend)
    return normalised(x, weights["norm.weight"]) @ weights["embed_tokens.weight"].T
