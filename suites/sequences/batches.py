"""How the oracles walk a batch. Tensors are (batch, tokens, ...).

A ragged batch is one row that holds its sequences end to end, and `cu_seqlens` has their boundaries.
Tokens past the last boundary are padding.
"""

import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Results = dict[str, Tensor]
_ALONG_THE_ROW = ("output", "chunk_states")
"""The results that a ragged batch lays end to end. The others have an entry for each sequence."""


def wide(x: Tensor) -> Tensor:
    """Kernels accumulate in float32 or better, so plain torch is held to that too."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def each_sequence(
    compute: Callable[..., Results],
    cu_seqlens: Tensor | None,
    by_token: Mapping[str, Tensor | None],
    by_sequence: Mapping[str, Tensor | None],
) -> Results:
    """Calls `compute` on sequences of one length, with those of these tensors that are given."""
    tokens = {name: wide(x) for name, x in by_token.items() if x is not None}
    states = {name: wide(x) for name, x in by_sequence.items() if x is not None}
    if cu_seqlens is None:
        return compute(**tokens, **states)

    boundaries = cu_seqlens.tolist()
    parts = []
    for number, (start, end) in enumerate(itertools.pairwise(boundaries)):
        own_tokens = {name: x[:, start:end] for name, x in tokens.items()}
        own_states = {name: x[number : number + 1] for name, x in states.items()}
        parts.append(compute(**own_tokens, **own_states))
    results = {
        name: torch.cat([part[name] for part in parts], dim=1 if name in _ALONG_THE_ROW else 0)
        for name in parts[0]
    }
    padding = [x[:, boundaries[-1] :] for x in tokens.values()]
    if padding[0].numel():
        results["output"] = _with_padding(results["output"], padding)
    return results


def _with_padding(output: Tensor, padding: list[Tensor]) -> Tensor:
    """Nothing is promised of padding. A product with NaN says so of its output and of its gradients."""
    unspecified = torch.nan * torch.stack([x.sum() for x in padding]).sum()
    return torch.cat([output, unspecified.expand(1, padding[0].shape[1], *output.shape[2:])], dim=1)
