"""Prompts as strings, so that a failing case can be read: `..ab####c` is padding, text, an image, text."""

from collections.abc import Sequence

import torch
from torch import Tensor

LETTERS = "abcdefghijklmn"
ALPHABET = ".#" + LETTERS
PADDING = 0
PLACEHOLDER = 1


def token_ids(prompts: Sequence[str], device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor([[ALPHABET.index(token) for token in prompt] for prompt in prompts], device=device)
