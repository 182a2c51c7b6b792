"""Causal depthwise convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from impl.sequences.arguments import check_rank, check_shape, widened
from impl.sequences.batch import Batch
from impl.sequences.result import Result


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """activation(convolution of `x` + `bias`) + `residual`, for `x` of (batch, tokens, channels).

    `weight` is (channels, taps), with the current token's tap last. A state is (sequences, channels, taps):
    the latest inputs, the oldest first. `mask` is (batch, tokens), and zeroes the inputs that are padding.
    """
    check_rank(3, x=x)
    check_rank(2, weight=weight)
    batch = Batch(x, cu_seqlens)
    channels, taps = x.shape[2], weight.shape[1]
    check_shape("weight", weight, channels, taps)
    check_shape("bias", bias, channels)
    check_shape("residual", residual, *x.shape)
    check_shape("initial_state", initial_state, len(batch), channels, taps)
    check_shape("mask", mask, *x.shape[:2])
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation={activation!r}: give "silu", its other name "swish", or None')

    inputs = batch.unpack(widened(x if mask is None else x * mask[..., None])).mT
    before = inputs.new_zeros(len(batch), channels, taps) if initial_state is None else initial_state
    history = torch.cat([before.to(inputs.dtype), inputs], dim=-1)
    # Window n holds the state after n tokens.
    windows = history.unfold(-1, taps, 1)
    final_state = windows[torch.arange(len(batch), device=x.device), :, batch.lengths]

    y = (windows[:, :, 1:] * weight[:, None]).sum(-1).mT
    if bias is not None:
        y = y + bias
    if activation:
        y = F.silu(y)
    y = batch.pack(y)
    if residual is not None:
        y = y + residual
    return Result(y.to(x.dtype), final_state.to(x.dtype))
