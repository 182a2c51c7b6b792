"""Joins a batch's image embeddings into the table that cursors point into, if they match the prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor


def image_table(images: Tensor | Sequence[Tensor | None] | None, placeholders: list[int]) -> Tensor | None:
    """The (image tokens, width) table for rows with so many placeholders each; None if none was given."""
    if images is None:
        images = [None] * len(placeholders)
    if isinstance(images, Tensor):
        return _from_batch(images, placeholders)
    if len(images) != len(placeholders):
        raise ValueError(
            f"images has {len(images)} entries for {len(placeholders)} rows; give one for each row, "
            "and None for a row without images"
        )
    tables = [None if each is None else _flat(each) for each in images]
    for row, (table, wanted) in enumerate(zip(tables, placeholders, strict=True)):
        if (given := 0 if table is None else len(table)) != wanted:
            raise ValueError(f"row {row} has {wanted} image placeholders but {given} image embeddings")
    present = [table for table in tables if table is not None]
    if len(widths := {table.shape[1] for table in present}) > 1:
        raise ValueError(f"images have widths {sorted(widths)}; give them all the text's width")
    return torch.cat(present) if present else None


def _from_batch(images: Tensor, placeholders: list[int]) -> Tensor:
    table = _flat(images)
    if len(table) != sum(placeholders):
        raise ValueError(
            f"the prompts have {sum(placeholders)} image placeholders (by row: {placeholders}) but there are "
            f"{len(table)} image embeddings (shape {list(images.shape)})"
        )
    for row, count in enumerate(placeholders):
        if images.dim() == 3 and count and count % images.shape[1]:
            raise ValueError(
                f"row {row} has {count} image placeholders, which is no whole number of "
                f"images of {images.shape[1]} tokens"
            )
    return table


def _flat(images: Tensor) -> Tensor:
    if images.dim() not in (2, 3):
        raise ValueError(
            f"images has shape {list(images.shape)}; give (image tokens, width) or (images, tokens, width)"
        )
    return images.flatten(0, -2)
