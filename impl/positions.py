"""Rotary position embeddings, in plain torch."""

import torch
from torch import Tensor

from impl.precision import at_least_float32

_LAYOUTS = ("bhtd", "bthd", "tbhd")


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str = "bhtd",
    interleaved: bool = False,
    offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate pairs of each head's values by the angles of their token's position.

    `layout` orders the batch, the heads, the tokens and a head's values. `cos` and `sin` are (positions,
    pairs) or (batch, positions, pairs). Pair i is values i and i + pairs, or with `interleaved` 2i and 2i +
    1; values past the pairs are kept. Each sequence starts at its offset. `cu_seqlens` gives the bounds of
    the sequences that are packed into a batch of one.
    """
    if layout not in _LAYOUTS:
        raise ValueError(f"layout={layout!r}: give one of {_LAYOUTS}")
    order = [layout.index(dim) for dim in "bthd"]
    back = ["bthd".index(dim) for dim in layout]
    q = q.permute(order)
    k = k.permute(order)
    _check(q, k, cos, sin)

    batch, length = q.shape[:2]
    positions = _positions(length, offsets, cu_seqlens, q.device)
    if positions.numel() and not 0 <= int(positions.min()) <= int(positions.max()) < cos.shape[-2]:
        raise ValueError(f"cos and sin hold {cos.shape[-2]} positions, and a token's is outside them")
    sequences = torch.arange(batch, device=q.device)[:, None]
    cos = at_least_float32(cos).expand(batch, -1, -1)[sequences, positions, None]
    sin = at_least_float32(sin).expand(batch, -1, -1)[sequences, positions, None]
    return _rotate(q, cos, sin, interleaved).permute(back), _rotate(k, cos, sin, interleaved).permute(back)


def _positions(length: int, offsets: int | Tensor, cu_seqlens: Tensor | None, device: torch.device) -> Tensor:
    """Of each token, as (1 or batch, length)."""
    tokens = torch.arange(length, device=device)
    starts = torch.as_tensor(offsets, device=device).reshape(-1)
    if cu_seqlens is None:
        return starts[:, None] + tokens
    sequence = torch.bucketize(tokens, cu_seqlens[1:], right=True)
    return (tokens - cu_seqlens[sequence] + starts.expand(len(cu_seqlens) - 1)[sequence])[None]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    turned, kept = x.split([2 * pairs, x.shape[-1] - 2 * pairs], -1)
    pair_dim = -1 if interleaved else -2
    first, second = turned.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(pair_dim)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_dim)
    return torch.cat([rotated.flatten(-2).to(x.dtype), kept], -1)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    if q.shape[:2] != k.shape[:2] or q.shape[-1] != k.shape[-1]:
        raise ValueError("q and k may differ only in their number of heads")
    if cos.shape != sin.shape or cos.dim() not in (2, 3):
        raise ValueError(
            f"cos is {list(cos.shape)} and sin is {list(sin.shape)}; give two 2-D or 3-D tables alike"
        )
    if 2 * cos.shape[-1] > q.shape[-1]:
        raise ValueError(f"cos and sin hold {cos.shape[-1]} pairs, and a head has only {q.shape[-1]} values")
