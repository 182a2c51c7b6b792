"""Linear attention and the gated delta rule.

`q` and `k` are (batch, tokens, heads, key size), and `v` is (batch, tokens, heads, value size). A state is
(sequences, heads, key size, value size), or with `values_first` its transpose, and is returned in float32.
Gates are logarithms of the state's decay at each token: `gate` has one for each head, `key_gate` one for
each of the state's rows, and `value_gate` one for each column.
"""

import torch.nn.functional as F
from torch import Tensor

from impl.sequences import chunks
from impl.sequences.arguments import check_rank, check_shape, group_size, widened
from impl.sequences.batch import Batch
from impl.sequences.result import Result

_DIVISOR_EPS = 1e-10
_LENGTH_EPS = 1e-6


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    gate: Tensor | None = None,
    head_gate: Tensor | None = None,
    key_gate: Tensor | None = None,
    value_gate: Tensor | None = None,
    scale: float | None = None,
    normalise: bool = False,
    reverse: bool = False,
    initial_state: Tensor | None = None,
    initial_key_sum: Tensor | None = None,
    values_first: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """Each token decays the state, adds the outer product of its key and value, and reads with its query.

    `head_gate` is a gate of (heads,) for every token. `normalise` divides by the query's product with the
    sum of the keys so far, which is a second state of (sequences, 1, heads, key size).
    """
    batch = Batch(q, cu_seqlens)
    queries, keys = _heads(q, k, v, gate)
    queries = _scaled(queries, scale)
    check_shape("head_gate", head_gate, v.shape[2])
    check_shape("initial_key_sum", initial_key_sum, len(batch), 1, *keys.shape[2:])
    if normalise and any(each is not None for each in (gate, head_gate, key_gate, value_gate)):
        raise ValueError("normalise=True takes no gate, since the sum of the keys does not decay")
    if initial_key_sum is not None and not normalise:
        raise ValueError("initial_key_sum needs normalise=True")
    if head_gate is not None:
        gate = head_gate.expand(v.shape[:3]) if gate is None else gate + head_gate

    gates = _gates(keys, v, gate, key_gate, value_gate)
    output, state = _scan(
        batch, queries, keys, v, gates, None, initial_state, values_first, chunk_size, reverse
    )
    if not normalise:
        return Result(output.to(q.dtype), state)

    rows = batch.unpack(keys)
    sums = rows.flip(1).cumsum(1).flip(1) if reverse else rows.cumsum(1)
    before = 0 if initial_key_sum is None else initial_key_sum
    divisor = (queries * batch.pack(before + sums)).sum(-1, keepdim=True) + _DIVISOR_EPS
    return Result((output / divisor).to(q.dtype), state, before + rows.sum(1, keepdim=True))


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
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
    values_first: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
) -> Result:
    """As linear attention, but a token writes `beta` times its value less what its key reads.

    `beta` has one number for each head, or for each value. `unit_keys` scales `q` and `k` to length 1.
    `log_rate` makes the gate -exp(log_rate) softplus(gate + gate_bias). `beta_logits` takes the sigmoid of
    `beta`, and `double_beta` twice that.
    """
    batch = Batch(q, cu_seqlens)
    queries, keys = _heads(q, k, v, gate)
    if unit_keys:
        queries, keys = (
            x * (x.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt() for x in (queries, keys)
        )
    gates = _gates(keys, v, _activated_gate(gate, log_rate, gate_bias), key_gate, value_gate)
    shares = _shares(v, beta, beta_logits, double_beta)
    queries = _scaled(queries, scale)
    output, state = _scan(batch, queries, keys, v, gates, shares, initial_state, values_first, chunk_size)
    return Result(output.to(q.dtype), state)


def _heads(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None) -> tuple[Tensor, Tensor]:
    """The queries and the keys, with a head for each of `v`."""
    check_rank(4, q=q, k=k, v=v)
    check_shape("k", k, *q.shape)
    check_shape("v", v, *q.shape[:2], *v.shape[2:])
    check_shape("gate", gate, *v.shape[:3])
    group = group_size(v.shape[2], k.shape[2])
    return widened(q).repeat_interleave(group, dim=2), widened(k).repeat_interleave(group, dim=2)


def _scaled(q: Tensor, scale: float | None) -> Tensor:
    return q * (q.shape[-1] ** -0.5 if scale is None else scale)


def _activated_gate(gate: Tensor | None, log_rate: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if log_rate is None and bias is None:
        return gate
    if gate is None or log_rate is None:
        raise ValueError("log_rate needs a gate, and gate_bias needs both")
    check_shape("log_rate", log_rate, gate.shape[2])
    check_shape("gate_bias", bias, gate.shape[2])
    return -widened(log_rate).exp() * F.softplus(widened(gate) if bias is None else widened(gate) + bias)


def _shares(v: Tensor, beta: Tensor | None, are_logits: bool, is_doubled: bool) -> Tensor:
    if is_doubled and not are_logits:
        raise ValueError("double_beta=True needs beta_logits=True; otherwise pass 2 * beta")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    check_shape("beta", beta, *(v.shape if beta.dim() == 4 else v.shape[:3]))
    shares = widened(beta if beta.dim() == 4 else beta[..., None])
    if are_logits:
        shares = shares.sigmoid()
    return 2 * shares if is_doubled else shares


def _gates(
    k: Tensor, v: Tensor, gate: Tensor | None, key_gate: Tensor | None, value_gate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Those of the state's rows and of its columns. A head's gate is one that all rows share."""
    check_shape("key_gate", key_gate, *k.shape)
    check_shape("value_gate", value_gate, *v.shape)
    zeros = k.new_zeros(*k.shape[:3], 1)
    rows = zeros if gate is None else zeros + gate[..., None]
    if key_gate is not None:
        rows = rows + key_gate
    return rows, zeros if value_gate is None else zeros + value_gate


def _scan(
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: tuple[Tensor, Tensor],
    beta: Tensor | None,
    state: Tensor | None,
    values_first: bool,
    chunk_size: int,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    matrix = (v.shape[3], k.shape[3]) if values_first else (k.shape[3], v.shape[3])
    check_shape("initial_state", state, len(batch), v.shape[2], *matrix)
    state = q.new_zeros(len(batch), v.shape[2], *matrix) if state is None else state.to(q.dtype)

    def by_head(x: Tensor) -> Tensor:
        """The zeros past a sequence's end neither decay its state nor write to it."""
        rows = batch.unpack(x.to(q.dtype)).transpose(1, 2)
        return rows.flip(2) if reverse else rows

    output, state = chunks.scan(
        by_head(q),
        by_head(k),
        by_head(v),
        key_gate=by_head(gates[0]),
        value_gate=by_head(gates[1]),
        beta=None if beta is None else by_head(beta),
        state=state.mT if values_first else state,
        chunk_size=chunk_size,
    )
    if reverse:
        output = output.flip(2)
    return batch.pack(output.transpose(1, 2)), state.mT if values_first else state
