"""The causal depthwise convolution that precedes the mixer in Mamba and DeltaNet."""

import torch
from torch import Tensor

from harness import Args, Data, Floats, Op, Workload

from . import inputs
from .batches import Results, each_sequence, wide
from .inputs import RAGGED, SEVERAL_CHUNKS, SHORT, Sizes, at, cases, hint, in_dtype, mixed, packed, setting


def causal_conv1d_oracle(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    hints: Args | None = None,
) -> Results:
    """`x` is (batch, tokens, channels), and `weight` (channels, taps), with the current token's tap last.

    A state is (sequences, channels, taps): the latest inputs, the oldest first.
    """
    channels, taps = weight.shape

    def convolve(
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        initial_state: Tensor | None = None,
    ) -> Results:
        batch, length, _ = x.shape
        if mask is not None:
            x = x * mask[..., None]
        before = x.new_zeros(batch, taps, channels) if initial_state is None else initial_state.mT
        history = torch.cat([before, x], dim=1)
        y = torch.zeros_like(x)
        for tap in range(taps):
            y = y + wide(weight)[:, tap] * history[:, 1 + tap : 1 + tap + length]
        if bias is not None:
            y = y + wide(bias)
        if activation:
            y = y * y.sigmoid()
        if residual is not None:
            y = y + residual
        if output_final_state:
            return {"output": y, "final_state": history[:, -taps:].mT}
        return {"output": y}

    by_token = {"x": x, "residual": residual, "mask": mask}
    results = each_sequence(convolve, cu_seqlens, by_token, {"initial_state": initial_state})
    return {name: result.to(x.dtype) for name, result in results.items()}


def weight(sizes: Sizes) -> Args:
    return {"weight": Floats((sizes.channels, sizes.taps), std=0.5, extremes=False)}


def required(sizes: Sizes) -> Args:
    return {"x": Floats((*sizes.tokens, sizes.channels)), **weight(sizes)}


def bias(sizes: Sizes) -> Args:
    return {"bias": Floats((sizes.channels,), std=0.5, extremes=False)}


def residual(sizes: Sizes) -> Args:
    return {"residual": Floats((*sizes.tokens, sizes.channels))}


def state_in(sizes: Sizes) -> Args:
    return {"initial_state": Floats((sizes.sequences, sizes.channels, sizes.taps))}


def left_padding(sizes: Sizes) -> Args:
    rows = [[int(token >= 3 * row) for token in range(sizes.length)] for row in range(sizes.batch)]
    return {"mask": Data(rows)}


silu = setting(activation="silu")
state_out = setting(output_final_state=True)
LAYER = (required, bias, silu, residual)
STATES = (state_in, state_out)
ORDINARY = cases(inputs.ORDINARY, required) | cases(inputs.ORDINARY, *LAYER)
SHORTER_THAN_THE_FILTER = [packed(2, 1, 3), packed(1, 66, 2)]
OTHER_FILTERS = [Sizes(67, taps=taps) for taps in (3, 2)]
LONG_FILTERS = [Sizes(67, taps=5), Sizes(130, taps=8)]
ANY = [*SEVERAL_CHUNKS, *SHORT, *RAGGED, *SHORTER_THAN_THE_FILTER, *OTHER_FILTERS]

causal_conv1d = Op(
    "causal_conv1d",
    ORDINARY,
    causal_conv1d_oracle,
    classes={
        **{name: cases(sizes, *LAYER) for name, sizes in inputs.LENGTHS.items()},
        "one channel": cases([Sizes(67, batch=1, channels=1)], *LAYER),
        "many channels": cases([Sizes(67, channels=128), Sizes(5, channels=261)], *LAYER),
        "one tap": cases([Sizes(67, taps=1)], *LAYER),
        "two or three taps": cases(OTHER_FILTERS, *LAYER),
        "more than four taps": cases(LONG_FILTERS, *LAYER),
        "a bias": cases(SEVERAL_CHUNKS, required, bias),
        "a residual": cases(SEVERAL_CHUNKS, required, residual),
        "an activation": cases([Sizes(67)], required, silu)
        | cases([Sizes(67)], required, setting(activation="swish")),
        "masked padding": cases(SEVERAL_CHUNKS, *LAYER, left_padding),
        "an initial state": cases([Sizes(16), Sizes(133)], required, state_in),
        "an initial state and an activation": cases(SEVERAL_CHUNKS, *LAYER, state_in),
        "an initial state in a ragged batch": cases(RAGGED, *LAYER, state_in),
        "an initial state and one or two tokens": cases(SHORT, *LAYER, state_in),
        "an initial state and other filters": cases([*OTHER_FILTERS, *LONG_FILTERS], *LAYER, state_in),
        "a final state": cases([Sizes(16), Sizes(130)], required, state_out),
        "a final state in a ragged batch": cases(RAGGED, required, state_out),
        "both states": cases(SEVERAL_CHUNKS, *LAYER, *STATES),
        "both states and one or two tokens": cases(SHORT, *LAYER, *STATES),
        "both states and other filters": cases([OTHER_FILTERS[0], LONG_FILTERS[0]], *LAYER, *STATES),
        "both states and short ragged sequences": cases(SHORTER_THAN_THE_FILTER, *LAYER, *STATES),
        "both states and empty sequences": cases(inputs.EMPTY_SEQUENCES, *LAYER, *STATES),
        "both states in bfloat16": in_dtype(cases(SEVERAL_CHUNKS, *LAYER, *STATES), "bfloat16"),
        "bfloat16 with float32 parameters": in_dtype(
            cases(SEVERAL_CHUNKS, *LAYER), "bfloat16", float32=["weight", "bias"]
        ),
        "boundaries on the host too": cases(RAGGED, *LAYER, hint(host_boundaries=True)),
        "a ready table of chunks": cases(RAGGED, *LAYER, hint(chunk_table=True)),
        "options together": mixed(ANY, required, [bias], [silu], [residual], [state_in], [state_out]),
    },
    refuses={
        "an unknown activation": cases([Sizes(37)], required, setting(activation="no such activation")),
        "a weight with too few channels": cases([Sizes(37)], required, at(weight, channels=8)),
        "too few initial states": cases(RAGGED[:1], required, at(state_in, lengths=(1,))),
    },
    workload=lambda **sizes: inputs.arguments(Sizes(**sizes), required, bias, silu),
    workloads=[
        Workload("small", {"length": 128, "channels": 64}),
        Workload("large", {"batch": 8, "length": 4096, "channels": 4096}, dtype="bfloat16", large=True),
    ],
)
