"""How torch spells the sequence ops that it has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness import Args, Binding, Unsupported, lookup

Call = Callable[[], Any]

binding = Binding("torch", module="torch", on_host=True)


def lacks(options: Args) -> None:
    if options:
        raise Unsupported(f"it has no option for `{next(iter(options))}`")


@binding.op("sequences.causal_conv1d")
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Call:
    lacks(others)
    if activation not in (None, "silu"):
        raise Unsupported("it takes no activation by name")
    if weight.dtype != x.dtype:
        raise Unsupported("it needs autocast for parameters of another dtype")
    conv1d = lookup("torch.nn.functional.conv1d")
    silu = lookup("torch.nn.functional.silu")
    _, length, channels = x.shape

    def run() -> Tensor:
        y = conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=channels)[..., :length].mT
        if activation:
            y = silu(y)
        return y if residual is None else y + residual

    return run


@binding.op("sequences.attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    scale: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    **others: Any,
) -> Call:
    lacks(others)
    function = lookup("torch.nn.functional.scaled_dot_product_attention")
    queries, keys = q.shape[1], k.shape[1]
    options: Args = {"scale": scale}
    if q.shape[2] != k.shape[2]:
        options["enable_gqa"] = True
    # Its causal flag excludes a mask, and aligns the first query with the first key.
    if bias is None and mask is None and (queries == keys or not causal):
        options["is_causal"] = causal
    else:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        if causal:
            seen = seen.tril(keys - queries)
        if mask is not None:
            seen = seen & mask[:, None, None, :]
        options["attn_mask"] = seen if bias is None else bias.masked_fill(~seen, -torch.inf)
    return lambda: function(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)
