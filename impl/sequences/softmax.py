"""Dense softmax attention. It holds every score, so its memory grows with the square of the length."""

import torch
from torch import Tensor

from impl.sequences.arguments import check_rank, check_shape, group_size, widened
from impl.sequences.batch import Batch


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    gate: Tensor | None = None,
    scale_gate: bool = False,
    sink: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    float32_output: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Tensors are (batch, tokens, heads, size), and several heads of `q` may share one of `k` and `v`.

    Fewer queries than keys belong to the last tokens; a ragged batch then has one for each sequence. A query
    sees no key that is `window` or more tokens back, and gives zeros if it sees none at all.

    `gate` is (batch, keys, heads): the logarithm of what each token leaves of the earlier keys' weights,
    times the scale with `scale_gate`. `sink` is each head's score for one more key, whose value is zero.
    `bias` is added to the scores, of (batch, heads, queries, keys). `mask` is (batch, keys), and false for
    padding.
    """
    _check(q, k, v, window, gate, sink, bias, mask, cu_seqlens)
    batch = Batch(k, cu_seqlens)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    group = group_size(q.shape[2], k.shape[2])
    keys, values = (batch.unpack(widened(x)).repeat_interleave(group, dim=2) for x in (k, v))

    key_places = torch.arange(keys.shape[1], device=q.device)
    is_decoding = batch.is_ragged and q.shape[1] != k.shape[1]
    if is_decoding:
        check_shape("q", q, 1, len(batch), *q.shape[2:])
        queries = widened(q).transpose(0, 1)
        query_places = (batch.lengths[:, None] - 1).clamp(min=0)
    else:
        queries = batch.unpack(widened(q))
        query_places = key_places[keys.shape[1] - queries.shape[1] :].expand(len(batch), -1)
    distance = (query_places[..., None] - key_places)[:, None]

    scores = scale * torch.einsum("bthk,bshk->bhts", queries, keys)
    if gate is not None:
        totals = batch.unpack(widened(gate)).cumsum(1).mT * (scale if scale_gate else 1)
        at_queries = totals.take_along_dim(query_places[:, None], dim=-1)
        scores = scores + (at_queries[..., None] - totals[..., None, :])
    if bias is not None:
        scores = scores + bias

    seen = (batch.is_token if mask is None else batch.is_token & mask.bool())[:, None, None]
    if causal:
        seen = seen & (distance >= 0)
    if window is not None:
        seen = seen & (distance < window)

    output = torch.einsum("bhts,bshv->bthv", _weights(scores, seen, sink), values)
    output = output.transpose(0, 1) if is_decoding else batch.pack(output)
    return output if float32_output else output.to(q.dtype)


def _weights(scores: Tensor, seen: Tensor, sink: Tensor | None) -> Tensor:
    """A row that sees nothing gives all its weight to a sink, so it needs no case of its own."""
    last = torch.where(seen.any(-1, keepdim=True), -torch.inf, 0.0)
    if sink is not None:
        last = sink[:, None, None]
    last = last.to(scores.dtype).expand(*scores.shape[:3], 1)
    return torch.cat([scores.masked_fill(~seen, -torch.inf), last], dim=-1).softmax(-1)[..., :-1]


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    gate: Tensor | None,
    sink: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    check_rank(4, q=q, k=k, v=v)
    rows, queries, heads, size = q.shape
    keys = k.shape[1]
    check_shape("k", k, rows, keys, k.shape[2], size)
    check_shape("v", v, *k.shape[:3], v.shape[3])
    check_shape("gate", gate, rows, keys, heads)
    check_shape("sink", sink, heads)
    check_shape("bias", bias, rows, heads, queries, keys)
    check_shape("mask", mask, rows, keys)
    if window is not None and window < 0:
        raise ValueError(f"window={window}: give 0 or more, or None for every earlier key")
    if cu_seqlens is None and queries > keys:
        raise ValueError(f"there are {queries} queries for {keys} keys; each query needs its token's key")
    if cu_seqlens is not None and (bias is not None or mask is not None):
        raise ValueError("a ragged batch takes no bias and no mask")
