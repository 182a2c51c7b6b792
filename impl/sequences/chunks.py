"""A linear recurrence, a chunk of tokens at a time: products within a chunk, and a state between chunks.

Tensors here are (sequences, heads, tokens, size). A gate's or beta's size is 1 where all of a head shares it.
"""

import torch
from torch import Tensor


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_gate: Tensor,
    value_gate: Tensor,
    beta: Tensor | None,
    state: Tensor,
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. With `beta` this is the delta rule."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size={chunk_size}: give 1 or more")
    outputs = [v[:, :, :0]]
    for start in range(0, q.shape[2], chunk_size):
        tokens = slice(start, start + chunk_size)
        queries, keys, written = q[:, :, tokens], k[:, :, tokens], v[:, :, tokens]
        by_key, by_value = _Decays(key_gate[:, :, tokens]), _Decays(value_gate[:, :, tokens])
        if beta is not None:
            held = _read(keys, state, by_key, by_value)
            written = _corrections(written - held, _weights(keys, keys, by_key, by_value), beta[:, :, tokens])
        recent = _summed(_weights(queries, keys, by_key, by_value), written)
        outputs.append(_read(queries, state, by_key, by_value) + recent)
        state = state * by_key.whole.mT * by_value.whole
        state = state + (keys * by_key.to_end).mT @ (written * by_value.to_end)
    return torch.cat(outputs, dim=2), state


class _Decays:
    """Each is the exponential of a sum of gates. A quotient of two decays would overflow."""

    def __init__(self, gate: Tensor) -> None:
        tokens = torch.arange(gate.shape[2], device=gate.device)
        is_later = (tokens[:, None] > tokens)[..., None]
        is_earlier = (tokens[:, None] < tokens)[..., None]
        self.between = (gate[:, :, :, None] * is_later).cumsum(2).exp().masked_fill(is_earlier, 0)
        """(..., to, from, size). Zero towards an earlier token."""
        self.from_start = gate.cumsum(2).exp()
        self.to_end = self.between[:, :, -1]
        self.whole = self.from_start[:, :, -1:]


def _read(q: Tensor, state: Tensor, by_key: _Decays, by_value: _Decays) -> Tensor:
    """What each token reads of the state that the chunk began with."""
    return (q * by_key.from_start) @ state * by_value.from_start


def _weights(q: Tensor, k: Tensor, by_key: _Decays, by_value: _Decays) -> Tensor:
    """(..., reader, writer, value size or 1): how much each token reads of what another wrote."""
    if by_key.between.shape[-1] == 1:
        products = (q @ k.mT)[..., None] * by_key.between
    else:
        products = (q[:, :, :, None] * k[:, :, None] * by_key.between).sum(-1, keepdim=True)
    return products * by_value.between


def _summed(weights: Tensor, written: Tensor) -> Tensor:
    if weights.shape[-1] == 1:
        return weights[..., 0] @ written
    return (weights * written[:, :, None]).sum(3)


def _corrections(missing: Tensor, weights: Tensor, beta: Tensor) -> Tensor:
    """Solves u[t] = beta[t] (missing[t] - the sum over s < t of weights[t, s] u[s]) for what is written."""
    systems = (beta[:, :, :, None] * weights).movedim(-1, 2)
    targets = beta * missing
    if systems.shape[2] == 1:
        return torch.linalg.solve_triangular(systems[:, :, 0], targets, upper=False, unitriangular=True)
    solved = torch.linalg.solve_triangular(systems, targets.mT[..., None], upper=False, unitriangular=True)
    return solved[..., 0].mT
