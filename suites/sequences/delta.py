"""The gated delta rule: a linear attention that replaces what a key held, where the plain one adds to it."""

import functools

import torch
from torch import Tensor

from harness import Args, Floats, Op, Workload

from . import inputs, recurrence
from .batches import Results, each_sequence, wide
from .inputs import RAGGED, SEVERAL_CHUNKS, Sizes, at, cases, forward_only, gate, hint, in_dtype, setting
from .recurrence import key_gate, scale, state_in, state_out, states, value_gate
from .rounding import lost_in_solving, operand

_EPS = 1e-6


def gated_delta_rule_oracle(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    gate: Tensor | None = None,
    key_gate: Tensor | None = None,
    value_gate: Tensor | None = None,
    scale: float | None = None,
    unit_keys: bool = False,
    log_rate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    beta_logits: bool = False,
    double_beta: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    output_chunk_states: bool = False,
    values_first: bool = False,
    cu_seqlens: Tensor | None = None,
    hints: Args | None = None,
) -> Results:
    """Several heads of `v` may share one of `q` and `k`. `beta` is one number for each head, or each value.

    The rest of a layer can be fused in: `unit_keys` scales `q` and `k` to length 1, `log_rate` makes the
    gate -exp(log_rate) softplus(gate + gate_bias), and `beta_logits` takes the sigmoid of `beta`.
    """
    queries, keys = (wide(x).repeat_interleave(v.shape[2] // k.shape[2], dim=2) for x in (q, k))
    if unit_keys:
        queries, keys = _unit(queries, q.dtype), _unit(keys, q.dtype)
    queries = queries * (q.shape[-1] ** -0.5 if scale is None else scale)

    if gate is not None and log_rate is not None:
        step = wide(gate) if gate_bias is None else wide(gate) + gate_bias
        gate = -log_rate.exp() * torch.logaddexp(step, torch.zeros_like(step))

    beta = torch.ones_like(v[..., :1]) if beta is None else wide(beta)
    if beta.dim() == 3:
        beta = beta[..., None]
    if beta_logits:
        beta = beta.sigmoid() * (2 if double_beta else 1)

    gates = {"gate": gate, "key_gate": key_gate, "value_gate": value_gate}
    by_token = {"q": queries, "k": keys, "v": v, "beta": beta, **gates}
    by_sequence = {"initial_state": recurrence.keys_first(initial_state, values_first)}
    every = each_sequence(functools.partial(_scan, dtype=q.dtype), cu_seqlens, by_token, by_sequence)
    return recurrence.requested(every, q.dtype, output_final_state, output_chunk_states, values_first)


def _scan(dtype: torch.dtype, initial_state: Tensor | None = None, **tokens: Tensor) -> Results:
    results = recurrence.scan(**tokens, initial_state=initial_state, dtype=dtype)
    q, k, v, beta = (tokens[name] for name in ("q", "k", "v", "beta"))
    has_chunked_form = beta.shape[-1] == 1 and not tokens.keys() & {"key_gate", "value_gate"}
    if dtype.itemsize == 2 and has_chunked_form and q.shape[1]:
        state = torch.zeros_like(results["final_state"]) if initial_state is None else initial_state
        for name, loss in lost_in_solving(q, k, v, beta, tokens.get("gate"), state, dtype).items():
            results[name] = results[name] + loss
    return results


def _unit(x: Tensor, dtype: torch.dtype) -> Tensor:
    length = (x.square().sum(-1, keepdim=True) + _EPS).sqrt()
    return operand(x / operand(length, dtype), dtype)


def values(sizes: Sizes) -> Args:
    return {"v": Floats((*sizes.tokens, sizes.output_heads, sizes.value))}


def required(sizes: Sizes) -> Args:
    """The state grows without bound unless beta |k|^2 stays below 2, so keys are a little shorter than 1."""
    shape = (*sizes.tokens, sizes.heads, sizes.key)
    return {
        "q": Floats(shape),
        "k": Floats(shape, std=0.8 * sizes.key**-0.5, extremes=False),
        **values(sizes),
    }


def beta(sizes: Sizes) -> Args:
    return {"beta": Floats((*sizes.tokens, sizes.output_heads), mean=0.5, std=0.15, extremes=False)}


def beta_for_each_value(sizes: Sizes) -> Args:
    shape = (*sizes.tokens, sizes.output_heads, sizes.value)
    return {"beta": Floats(shape, mean=0.5, std=0.15, extremes=False)}


def beta_logits(sizes: Sizes) -> Args:
    return {"beta": Floats((*sizes.tokens, sizes.output_heads), extremes=False), "beta_logits": True}


def unit_keys(sizes: Sizes) -> Args:
    return {"k": Floats((*sizes.tokens, sizes.heads, sizes.key)), "unit_keys": True}


def raw_gate(sizes: Sizes) -> Args:
    return {
        "gate": Floats((*sizes.tokens, sizes.output_heads), extremes=False),
        "log_rate": Floats((sizes.output_heads,), mean=-2, std=0.5, extremes=False, dtype="float32"),
    }


def biased_raw_gate(sizes: Sizes) -> Args:
    return {**raw_gate(sizes), "gate_bias": Floats((sizes.output_heads,), extremes=False, dtype="float32")}


def gated(sizes: Sizes) -> Args:
    return {**required(sizes), **beta(sizes), **gate(sizes)}


def layer(sizes: Sizes) -> Args:
    """As a model calls it."""
    return {**gated(sizes), **unit_keys(sizes), **states(sizes)}


double_beta = setting(double_beta=True)
ONE = SEVERAL_CHUNKS[:1]

gated_delta_rule = Op(
    "gated_delta_rule",
    cases(inputs.ORDINARY, gated) | cases(inputs.ORDINARY, layer),
    gated_delta_rule_oracle,
    classes={
        **{name: cases(sizes, layer) for name, sizes in inputs.LENGTHS.items()},
        **inputs.with_head_sizes(layer),
        "a ragged batch without states": cases(RAGGED[:1], gated),
        "grouped heads": cases(inputs.GROUPED, layer),
        "a scale": cases(ONE, gated, scale),
        "keys scaled to length 1": cases(ONE, gated, unit_keys),
        "a weak gate": cases(SEVERAL_CHUNKS[1:], layer, inputs.weak_gate),
        "a strong gate": cases(ONE, layer, inputs.strong_gate),
        "no gate": in_dtype(
            cases(ONE, required, beta) | cases(RAGGED[:1], required, beta, unit_keys, states, scale),
            "float16",
        ),
        "no beta": cases(ONE, required, gate),
        "a beta for each value": cases(ONE, layer, beta_for_each_value),
        "a gate for each key": cases(ONE, required, beta, key_gate, states),
        "a gate for each value": cases(ONE, required, beta, value_gate, states),
        "a gate made in the kernel": cases(ONE, layer, raw_gate) | cases(RAGGED[:1], layer, biased_raw_gate),
        "beta made in the kernel": cases(ONE, layer, beta_logits)
        | cases(ONE, layer, beta_logits, double_beta),
        "an initial state": cases(ONE, gated, state_in),
        "a final state": cases(ONE, gated, state_out),
        "states with the values first": cases([*ONE, RAGGED[0]], layer, recurrence.transposed_states),
        "bfloat16 with float32 gates": in_dtype(cases(ONE, layer), "bfloat16", float32=["gate", "beta"]),
        "a bfloat16 initial state": in_dtype(cases(ONE, layer, recurrence.narrow_states), "bfloat16"),
        "the state of each chunk": forward_only(cases([*ONE, RAGGED[1]], layer, recurrence.chunk_states_out)),
        "another chunk size": cases(ONE, layer, hint(chunk_size=16)) | cases(ONE, layer, hint(chunk_size=32)),
        "boundaries on the host too": cases(RAGGED[:1], layer, hint(host_boundaries=True)),
        "a ready table of chunks": cases(RAGGED[:1], layer, hint(chunk_table=True)),
        "a table of chunks of a fixed size": forward_only(
            cases(inputs.PADDED[:1], layer, hint(fixed_shapes=True))
        ),
        "nothing recomputed": cases(ONE, layer, hint(keep_intermediates=True)),
        "every option": cases(
            inputs.resized(RAGGED[:1], heads=2, group=3),
            *(layer, biased_raw_gate, beta_logits, recurrence.transposed_states, scale),
        ),
        "options together": inputs.mixed(
            [*SEVERAL_CHUNKS, *RAGGED, *inputs.GROUPED],
            gated,
            *([unit_keys], [biased_raw_gate], [beta_logits], [state_in], [state_out], [scale]),
        ),
    },
    refuses={
        "a ragged batch of two rows": cases(inputs.TWO_RAGGED_ROWS, gated),
        "too few initial states": cases(RAGGED[:1], layer, at(states, lengths=(1,))),
        "heads that form no groups": cases(ONE, gated, *(at(each, heads=4) for each in (values, beta, gate))),
        "a doubled beta that is no logit": cases(ONE, gated, double_beta),
    },
    tf32=True,
    on_other_cards=["wide values"],
    workload=lambda **sizes: inputs.arguments(Sizes(**sizes), layer),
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
