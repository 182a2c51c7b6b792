"""Linear attention: plain, normalised, or with gates that decay its state."""

import functools

import torch
from torch import Tensor

from harness import Args, Floats, Op, Workload

from . import inputs, recurrence
from .batches import Results, each_sequence, wide
from .inputs import RAGGED, SEVERAL_CHUNKS, Sizes, at, cases, forward_only, gate, hint, in_dtype, setting
from .recurrence import key_gate, scale, state_in, state_out, states, value_gate
from .rounding import lost_in_scores, operand

_EPS = 1e-10


def linear_attention_oracle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    head_gate: Tensor | None = None,
    key_gate: Tensor | None = None,
    value_gate: Tensor | None = None,
    scale: float | None = None,
    normalise: bool = False,
    reverse: bool = False,
    initial_state: Tensor | None = None,
    initial_key_sum: Tensor | None = None,
    output_final_state: bool = False,
    output_chunk_states: bool = False,
    output_scores: bool = False,
    values_first: bool = False,
    cu_seqlens: Tensor | None = None,
    hints: Args | None = None,
) -> Results:
    """`head_gate` is one gate for each head, the same at every token.

    `normalise` divides by the query's product with the sum of the keys so far. That sum is then a second
    state, of (sequences, 1, heads, key size).
    """
    queries = wide(q) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if head_gate is not None:
        gate = head_gate.expand(q.shape[:3])

    def attend(
        initial_state: Tensor | None = None, initial_key_sum: Tensor | None = None, **tokens: Tensor
    ) -> Results:
        if reverse:
            tokens = {name: x.flip(1) for name, x in tokens.items()}
        results = recurrence.scan(**tokens, initial_state=initial_state, dtype=q.dtype)
        if tokens.keys() == {"q", "k", "v"}:  # Under a gate, few scores are large enough to matter.
            results["output"] = results["output"] + lost_in_scores(**tokens, dtype=q.dtype)
        if normalise:
            keys = tokens["k"]
            if initial_key_sum is None:
                initial_key_sum = keys.new_zeros(len(keys), 1, *keys.shape[2:])
            sums = torch.cat([initial_key_sum, keys], dim=1).cumsum(1)
            # A query's gradient is a difference of what the two pass back, and each is rounded first.
            divisor = (operand(tokens["q"], q.dtype) * sums[:, 1:]).sum(-1, keepdim=True) + _EPS
            results["output"] = operand(results["output"], q.dtype) / divisor
            results["final_key_sum"] = sums[:, -1:]
        if reverse:
            results["output"] = results["output"].flip(1)
        return results

    by_token = {"q": queries, "k": k, "v": v, "gate": gate, "key_gate": key_gate, "value_gate": value_gate}
    by_sequence = {
        "initial_state": recurrence.keys_first(initial_state, values_first),
        "initial_key_sum": initial_key_sum,
    }
    every = each_sequence(attend, cu_seqlens, by_token, by_sequence)
    results = recurrence.requested(every, q.dtype, output_final_state, output_chunk_states, values_first)
    if normalise and output_final_state:
        results["final_key_sum"] = every["final_key_sum"]
    if output_scores:
        results["scores"] = _scores(queries, wide(k), gate).to(q.dtype)
    return results


def _scores(q: Tensor, k: Tensor, gate: Tensor | None) -> Tensor:
    """(batch, heads, tokens, tokens): the weight that each token's output gives to each value."""
    scores = torch.einsum("bthk,bshk->bhts", q, k)
    if gate is not None:
        total = wide(gate).cumsum(1).mT
        scores = scores * (total[..., :, None] - total[..., None, :]).tril().exp()
    return scores.tril()


def required(sizes: Sizes) -> Args:
    keys = Floats((*sizes.tokens, sizes.heads, sizes.key))
    return {"q": keys, "k": keys, "v": Floats((*sizes.tokens, sizes.heads, sizes.value))}


def head_gate(sizes: Sizes) -> Args:
    """A constant of the model, as in RetNet."""
    return {
        "head_gate": Floats((sizes.heads,), mean=-0.1, std=0.016, extremes=False, grad=False, dtype="float32")
    }


def normalised(sizes: Sizes) -> Args:
    """Queries and keys come from a positive feature map, or the divisor could be zero."""
    features = Floats((*sizes.tokens, sizes.heads, sizes.key), positive=True, extremes=False)
    return {"q": features, "k": features, "normalise": True}


def key_sum_in(sizes: Sizes) -> Args:
    shape = (sizes.sequences, 1, sizes.heads, sizes.key)
    return {"initial_key_sum": Floats(shape, positive=True, extremes=False, dtype="float32")}


reverse = setting(reverse=True)
strong_key_gate = functools.partial(key_gate, strength=3.0)
GATED = (required, gate)
BY_KEY = (required, key_gate)
NORMALISED_STATES = (required, normalised, states, key_sum_in)
ONE = SEVERAL_CHUNKS[:1]

linear_attention = Op(
    "linear_attention",
    cases(inputs.ORDINARY, required) | cases(inputs.ORDINARY, *GATED),
    linear_attention_oracle,
    classes={
        **{name: cases(sizes, *GATED) for name, sizes in inputs.LENGTHS.items()},
        **inputs.with_head_sizes(*GATED),
        "a scale": cases(ONE, required, scale) | cases(ONE, *GATED, scale),
        "a ragged batch without gates": cases(RAGGED, required),
        "a weak gate": cases(SEVERAL_CHUNKS[1:], required, inputs.weak_gate),
        "a strong gate": cases(ONE, required, inputs.strong_gate),
        "a gate for each head": cases(SEVERAL_CHUNKS, required, head_gate),
        "a gate for each head, and both states": cases([*ONE, RAGGED[0]], required, head_gate, states),
        "a gate for each key": cases(SEVERAL_CHUNKS, *BY_KEY),
        "a strong gate for each key": cases(ONE, required, strong_key_gate, scale),
        "a gate for each key, and both states": cases([*ONE, RAGGED[1]], *BY_KEY, states),
        "a gate for each key, and wide heads": cases(
            [Sizes(67, heads=1, key=260, value=72)], *BY_KEY, states
        ),
        "a gate for each value": cases(ONE, required, value_gate) | cases(ONE, *BY_KEY, value_gate, states),
        "an initial state": cases(ONE, required, state_in) | cases(ONE, *GATED, state_in),
        "a final state": cases(ONE, required, state_out) | cases(ONE, *GATED, state_out),
        "both states": cases(SEVERAL_CHUNKS, required, states),
        "both states and a gate": cases(SEVERAL_CHUNKS, required, inputs.weak_gate, states),
        "both states and one or two tokens": cases(inputs.SHORT, *GATED, states),
        "both states in a ragged batch": cases(RAGGED, *GATED, states),
        "both states and empty sequences": cases(inputs.EMPTY_SEQUENCES, *GATED, states),
        "both states and wide heads": cases([Sizes(67, heads=1, key=72, value=136)], *GATED, states),
        "states with the values first": cases(ONE, *GATED, recurrence.transposed_states)
        | cases(ONE, *BY_KEY, recurrence.transposed_states),
        "bfloat16 with float32 gates and states": in_dtype(
            cases(ONE, *GATED, states) | cases(ONE, *BY_KEY, states), "bfloat16", float32=["gate", "key_gate"]
        ),
        "a bfloat16 initial state": in_dtype(cases(ONE, *GATED, recurrence.narrow_states), "bfloat16"),
        "normalised": cases(ONE, required, normalised) | cases(ONE, required, normalised, scale),
        "normalised in float16": in_dtype(cases(SEVERAL_CHUNKS[1:], required, normalised), "float16"),
        "normalised in a ragged batch": cases(RAGGED, required, normalised),
        "normalised with both states": cases([*ONE, RAGGED[0]], *NORMALISED_STATES),
        "normalised with empty sequences": cases(inputs.EMPTY_SEQUENCES, *NORMALISED_STATES),
        "reversed": cases(ONE, required, reverse) | cases(ONE, *GATED, reverse),
        "reversed with both states": cases(RAGGED[:1], *GATED, reverse, states)
        | cases(ONE, *BY_KEY, value_gate, reverse, states),
        "reversed and normalised": cases(ONE, required, normalised, reverse)
        | cases(RAGGED[:1], *NORMALISED_STATES, reverse),
        "the state of each chunk": forward_only(
            cases([*ONE, RAGGED[1]], *BY_KEY, states, recurrence.chunk_states_out)
        ),
        "the scores": forward_only(cases(SEVERAL_CHUNKS, *GATED, setting(output_scores=True))),
        "another chunk size": cases(ONE, *GATED, hint(chunk_size=16))
        | cases(RAGGED[:1], *GATED, hint(chunk_size=32)),
        "boundaries on the host too": cases(RAGGED[:1], *GATED, hint(host_boundaries=True)),
        "a buffer for the output": forward_only(
            cases(ONE, required, hint(buffer=True)) | cases(ONE, *BY_KEY, hint(buffer=True))
        ),
        "options together": inputs.mixed(
            [*SEVERAL_CHUNKS, *RAGGED],
            required,
            [gate, head_gate, key_gate],
            [state_in],
            [state_out],
            [scale],
        ),
    },
    refuses={
        "a ragged batch of two rows": cases(inputs.TWO_RAGGED_ROWS, *GATED),
        "too few initial states": cases(RAGGED[:1], *GATED, at(states, lengths=(1,))),
    },
    tf32=True,
    on_other_cards=["wide values"],
    workload=lambda **sizes: inputs.arguments(Sizes(**sizes), required),
    workloads=[
        Workload("small", {"length": 128}),
        Workload(
            "large",
            {"batch": 4, "length": 4096, "heads": 16, "key": 128, "value": 128},
            dtype="bfloat16",
            large=True,
        ),
    ],
)
