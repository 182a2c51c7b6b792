"""Ops along a sequence, in plain torch. Tensors are (batch, tokens, ...)."""

from impl.sequences.convolution import causal_conv1d
from impl.sequences.recurrences import gated_delta_rule, linear_attention
from impl.sequences.result import Result
from impl.sequences.softmax import attention

__all__ = ["Result", "attention", "causal_conv1d", "gated_delta_rule", "linear_attention"]
