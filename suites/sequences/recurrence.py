"""The recurrence behind linear attention and the delta rule, and the options that they share.

`q` and `k` are (batch, tokens, heads, key size), and `v` is (batch, tokens, heads, value size). Each head
of each sequence has a state, a matrix of (key size, value size). Gates are logarithms of decays.
"""

import torch
from torch import Tensor

from harness import Args, Floats

from .batches import Results
from .inputs import Sizes, log_gate, setting
from .rounding import CHUNK, operand, under_gate


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    key_gate: Tensor | None = None,
    value_gate: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    *,
    dtype: torch.dtype,
) -> Results:
    """One token at a time: decay the state, write the value under the key, and read with the query.

    With `beta`, what is written is that share of the value's difference from what the key reads.
    `dtype` is the one that the op was called with.
    """
    batch, length, heads, key_size = k.shape
    if initial_state is None:
        initial_state = v.new_zeros(batch, heads, key_size, v.shape[-1])
    state = initial_state.flatten(0, 1)
    q, k = (under_gate(under_gate(x, gate, dtype), key_gate, dtype) for x in (q, k))
    queries, keys, values = _rows(q), _rows(k), _rows(v)
    key_columns = _columns(k)
    betas = () if beta is None else _rows(beta)
    decays = []
    if gate is not None:
        decays.append(_rows(gate.exp()[..., None]))
    if key_gate is not None:
        decays.append(_columns(key_gate.exp()))
    if value_gate is not None:
        decays.append(_rows(value_gate.exp()))

    # The empty entries serve a sequence without tokens.
    outputs = [state[:, :0]]
    chunk_states = [state[:, None][:, :0]]
    for token in range(length):
        if token % CHUNK == 0:
            chunk_states.append(state[:, None])
        for decay in decays:
            state = state * decay[token]
        written = values[token]
        if betas:
            written = betas[token] * (written - operand(keys[token].bmm(state), dtype))
        state = state + key_columns[token].bmm(written)
        outputs.append(queries[token].bmm(state))
    return {
        "output": torch.cat(outputs, dim=1).unflatten(0, (batch, heads)).transpose(1, 2),
        "final_state": state.unflatten(0, (batch, heads)),
        "chunk_states": torch.cat(chunk_states, dim=1).unflatten(0, (batch, heads)).transpose(1, 2),
    }


def _rows(x: Tensor) -> tuple[Tensor, ...]:
    """For each token, a matrix of one row for each head of each sequence."""
    return x.transpose(0, 1).flatten(1, 2)[..., None, :].unbind()


def _columns(x: Tensor) -> tuple[Tensor, ...]:
    return x.transpose(0, 1).flatten(1, 2)[..., None].unbind()


def keys_first(state: Tensor | None, values_first: bool) -> Tensor | None:
    return state.mT if state is not None and values_first else state


def requested(
    results: Results, dtype: torch.dtype, final_state: bool, chunk_states: bool, values_first: bool
) -> Results:
    """The final state stays in float32, since a later call goes on from it."""
    states = {}
    if final_state:
        states["final_state"] = results["final_state"]
    if chunk_states:
        states["chunk_states"] = results["chunk_states"].to(dtype)
    if values_first:
        states = {name: state.mT for name, state in states.items()}
    return {"output": results["output"].to(dtype), **states}


def key_gate(sizes: Sizes, strength: float = 0.1) -> Args:
    return {"key_gate": log_gate(*sizes.tokens, sizes.output_heads, sizes.key, strength=strength)}


def value_gate(sizes: Sizes) -> Args:
    return {"value_gate": log_gate(*sizes.tokens, sizes.output_heads, sizes.value)}


def state_in(sizes: Sizes, dtype: str | None = "float32") -> Args:
    shape = (sizes.sequences, sizes.output_heads, sizes.key, sizes.value)
    return {"initial_state": Floats(shape, dtype=dtype, extremes=False)}


def states(sizes: Sizes) -> Args:
    return {**state_in(sizes), "output_final_state": True}


def narrow_states(sizes: Sizes) -> Args:
    """The initial one has the dtype of the other inputs."""
    return {**state_in(sizes, dtype=None), "output_final_state": True}


def transposed_states(sizes: Sizes) -> Args:
    shape = (sizes.sequences, sizes.output_heads, sizes.value, sizes.key)
    state = Floats(shape, dtype="float32", extremes=False)
    return {"initial_state": state, "output_final_state": True, "values_first": True}


state_out = setting(output_final_state=True)
chunk_states_out = setting(output_chunk_states=True)
scale = setting(scale=0.7)
