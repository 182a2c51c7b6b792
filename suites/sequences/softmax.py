"""Dense softmax attention."""

import torch
from torch import Tensor

from harness import Args, Data, Floats, Op, Workload

from . import inputs
from .batches import Results, each_sequence
from .inputs import GROUPED, RAGGED, SEVERAL_CHUNKS, Option, Sizes, at, cases, gate, hint, in_dtype, setting
from .rounding import operand


def attention_oracle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    hints: Args | None = None,
) -> Tensor:
    """Tensors are (batch, tokens, heads, size), and several heads of `q` may share one of `k` and `v`.

    Fewer queries than keys belong to the last tokens. A ragged batch then has one for each sequence.
    A score gains the gates of the tokens after its key, up to its query. `sink` is each head's score for
    one more key, whose value is zero. `mask` is (batch, keys), and false for padding.
    """
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    group = q.shape[2] // k.shape[2]
    dtype = q.dtype

    def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Results:
        k, v = (x.repeat_interleave(group, dim=2) for x in (k, v))
        if not k.shape[1]:
            return {"output": v}
        scores = factor * torch.einsum("bthk,bshk->bhts", q, k)
        keys = torch.arange(k.shape[1])
        queries = keys[k.shape[1] - q.shape[1] :]
        distance = queries[:, None] - keys
        if gate is not None:
            total = (factor * gate if scale_gate else gate).cumsum(1).mT
            scores = scores + (total[..., queries, None] - total[..., None, :])
        if bias is not None:
            scores = scores + bias
        if causal:
            scores = scores.masked_fill(distance < 0, -torch.inf)
        if window is not None:
            scores = scores.masked_fill(distance >= window, -torch.inf)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None, None, :], -torch.inf)
        if sink is not None:
            scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        powers = (scores - scores.detach().amax(-1, keepdim=True)).exp()
        weighted = operand(powers[..., : len(keys)], dtype) @ operand(v.transpose(1, 2), dtype)
        return {"output": (operand(weighted, dtype) / powers.sum(-1, keepdim=True)).transpose(1, 2)}

    if cu_seqlens is not None and q.shape[1] != k.shape[1]:
        results = each_sequence(attend, cu_seqlens, {"k": k, "v": v, "gate": gate}, {"q": q.transpose(0, 1)})
    else:
        results = each_sequence(attend, cu_seqlens, {"q": q, "k": k, "v": v, "gate": gate}, {})
    return results["output"] if float32_output else results["output"].to(q.dtype)


def queries(sizes: Sizes) -> Args:
    return {"q": Floats((*sizes.tokens, sizes.output_heads, sizes.key))}


def required(sizes: Sizes) -> Args:
    heads = (*sizes.tokens, sizes.heads)
    return {**queries(sizes), "k": Floats((*heads, sizes.key)), "v": Floats((*heads, sizes.value))}


def last_queries(sizes: Sizes) -> Args:
    """One for each sequence, as in decoding."""
    return {"q": Floats((sizes.batch, len(sizes.lengths) or 1, sizes.output_heads, sizes.key))}


def sink(sizes: Sizes) -> Args:
    return {"sink": Floats((sizes.output_heads,), mean=1, extremes=False)}


def bias(sizes: Sizes) -> Args:
    return {"bias": Floats((sizes.batch, sizes.output_heads, sizes.length, sizes.length), extremes=False)}


def right_padding(sizes: Sizes) -> Args:
    rows = [[token < sizes.length - 5 * row for token in range(sizes.length)] for row in range(sizes.batch)]
    return {"mask": Data(rows, "bool")}


def window(tokens: int) -> Option:
    return setting(window=tokens)


def decoding(sizes: list[Sizes], *options: Option) -> inputs.Cases:
    return inputs.forward_only(cases(sizes, required, last_queries, *options))


scale = setting(scale=0.7)
not_causal = setting(causal=False)
ONE = SEVERAL_CHUNKS[:1]
TWO_TILES = SEVERAL_CHUNKS[1:]
LONG = inputs.LENGTHS["five chunks"]
GROUPED_AND_RAGGED = inputs.resized(RAGGED, heads=2, group=3)

attention = Op(
    "attention",
    cases([*inputs.ORDINARY, *TWO_TILES], required),
    attention_oracle,
    classes={
        **{name: cases(sizes, required) for name, sizes in inputs.LENGTHS.items()},
        **inputs.with_head_sizes(required),
        "grouped heads": cases(GROUPED, required),
        "one head of keys": cases([Sizes(67, heads=1, group=4)], required),
        "a scale": cases(TWO_TILES, required, scale),
        "a gate": cases(SEVERAL_CHUNKS, required, gate),
        "a weak gate": cases(LONG, required, inputs.weak_gate),
        "a strong gate": cases(TWO_TILES, required, inputs.strong_gate),
        "a gate and grouped heads in a ragged batch": cases(GROUPED_AND_RAGGED, required, gate),
        "a narrow window": cases(TWO_TILES, required, window(7)) | cases(TWO_TILES, required, window(1)),
        "a wide window": cases(LONG, required, window(64)) | cases(LONG, required, window(150)),
        "a window past the start": cases(ONE, required, window(150)),
        "a window in a ragged batch": cases(RAGGED, required, window(7)),
        "a sink": cases(SEVERAL_CHUNKS, required, sink),
        "a sink and an empty window": cases(ONE, required, sink, window(0)),
        "bfloat16 with float32 gates and sinks": in_dtype(
            cases(TWO_TILES, required, gate) | cases(TWO_TILES, required, sink),
            "bfloat16",
            float32=["gate", "sink"],
        ),
        "a float32 output": in_dtype(cases(TWO_TILES, required, setting(float32_output=True)), "bfloat16"),
        "not causal": cases(SEVERAL_CHUNKS, required, not_causal),
        "a bias": cases(ONE, required, bias) | cases(ONE, required, bias, not_causal),
        "masked padding": cases(ONE, required, right_padding)
        | cases(ONE, required, right_padding, not_causal),
        "fewer queries than keys": cases(ONE, required, at(queries, length=5))
        | cases(ONE, required, at(queries, length=5), not_causal),
        "decoding": decoding([*ONE, RAGGED[1]]),
        "decoding with wide values": in_dtype(decoding([inputs.packed(5, 67, key=24, value=264)]), "float16"),
        "decoding with a gate": decoding(GROUPED_AND_RAGGED[1:], gate)
        | decoding(GROUPED_AND_RAGGED[1:], gate, scale, setting(scale_gate=True)),
        "decoding with a sink": decoding(GROUPED_AND_RAGGED[1:], sink),
        "decoding with a window": decoding(RAGGED[1:], window(7))
        | decoding(RAGGED[1:], window(70), gate, sink),
        "a ready table of chunks": cases(RAGGED[1:], required, hint(chunk_table=True)),
        "every option": cases(GROUPED_AND_RAGGED[1:], required, gate, sink, window(70), scale),
        "options together": inputs.mixed(
            [*SEVERAL_CHUNKS, *RAGGED, *GROUPED], required, [gate], [sink], [window(7), window(70)], [scale]
        ),
    },
    refuses={
        "a ragged batch of two rows": cases(inputs.TWO_RAGGED_ROWS, required),
        "heads that form no groups": cases(ONE, required, at(queries, heads=4)),
        "queries and keys of two sizes": cases(ONE, required, at(queries, key=32)),
        "a negative window": cases(ONE, required, window(-1)),
        "too few sinks": cases(ONE, required, at(sink, heads=2)),
    },
    tf32=True,
    on_other_cards=["wide values"],
    workload=lambda **sizes: inputs.arguments(Sizes(**sizes), required),
    workloads=[
        Workload("small", {"length": 128}),
        Workload(
            "large",
            {"batch": 2, "length": 2048, "heads": 16, "key": 128, "value": 128},
            dtype="bfloat16",
            large=True,
        ),
    ],
)
