"""A ragged batch as a rectangular one, so that each op is written once."""

import torch
from torch import Tensor


class Batch:
    """The sequences in a tensor of (rows, tokens, ...).

    Without `cu_seqlens` each row is one. With it, a single row holds them end to end between those
    boundaries, and any tokens past the last are padding.
    """

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        rows, self.tokens = x.shape[:2]
        self.is_ragged = cu_seqlens is not None
        if cu_seqlens is None:
            self.lengths = torch.full((rows,), self.tokens, device=x.device)
            longest = self.tokens
        else:
            _check_boundaries(cu_seqlens, rows, self.tokens)
            self.lengths = cu_seqlens.diff().to(x.device, torch.int64)
            longest = int(self.lengths.max())
        self.is_token = torch.arange(longest, device=x.device) < self.lengths[:, None]

    def __len__(self) -> int:
        return len(self.lengths)

    def unpack(self, x: Tensor) -> Tensor:
        """A row for each sequence, with zeros after its end."""
        if not self.is_ragged:
            return x
        rows = x.new_zeros(*self.is_token.shape, *x.shape[2:])
        return rows.index_put((self.is_token,), x[0, : int(self.lengths.sum())])

    def pack(self, rows: Tensor) -> Tensor:
        """The inverse of `unpack`. Padding gets zeros."""
        if not self.is_ragged:
            return rows
        tokens = rows[self.is_token]
        return torch.cat([tokens, rows.new_zeros(self.tokens - len(tokens), *rows.shape[2:])])[None]


def _check_boundaries(cu_seqlens: Tensor, rows: int, tokens: int) -> None:
    if rows != 1:
        raise ValueError(f"a ragged batch has {rows} rows; lay its sequences end to end in one")
    is_list = cu_seqlens.dim() == 1 and len(cu_seqlens) > 1 and not cu_seqlens.is_floating_point()
    if not is_list or cu_seqlens[0] != 0 or cu_seqlens[-1] > tokens or (cu_seqlens.diff() < 0).any():
        raise ValueError(
            f"cu_seqlens={cu_seqlens.tolist()}: give integers that rise from 0 to at most {tokens}"
        )
