"""The cursor, and the step that moves it. No shape depends on a value, and no value reaches the host."""

import torch
from torch import Tensor


def first_cursor(is_image: Tensor) -> Tensor:
    """Where each row's embeddings begin in the batch's table, given the whole prompts' placeholders."""
    check_mask("is_image", is_image)
    counts = is_image.sum(1)
    return counts.cumsum(0) - counts


def merge_image_embeddings(
    text: Tensor, is_image: Tensor, images: Tensor, cursor: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk's embeddings with the images in place of their placeholders, and the next chunk's cursor.

    `text` is (batch, columns, width), `is_image` (batch, columns), `images` (image tokens, width) and
    `cursor` (batch,). The k-th placeholder of row b, counted from 0, takes `images[cursor[b] + k]`.

    A placeholder that points outside `images` becomes NaN: raising would need a host synchronisation,
    and a device assertion would end the CUDA context.
    """
    _check(text, is_image, images, cursor)
    index = cursor[:, None] + is_image.cumsum(1) - 1
    if images.shape[0] == 0:
        # Joined rather than replaced, so that the empty table still gets its (empty) gradient.
        images = torch.cat([images, images.new_full((1, images.shape[1]), torch.nan)])
    inside = index.clamp(0, images.shape[0] - 1)
    taken = images[inside].masked_fill_((inside != index)[..., None], torch.nan)
    return torch.where(is_image[..., None], taken, text), cursor + is_image.sum(1, dtype=cursor.dtype)


def check_mask(name: str, mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} is {mask.dtype}; give a bool tensor, such as `ids == image_token`")
    if mask.dim() != 2:
        raise ValueError(f"{name} has shape {list(mask.shape)}; give (batch, columns)")


def _check(text: Tensor, is_image: Tensor, images: Tensor, cursor: Tensor) -> None:
    check_mask("is_image", is_image)
    if text.dim() != 3 or text.shape[:2] != is_image.shape:
        raise ValueError(
            f"text has shape {list(text.shape)} and is_image {list(is_image.shape)}; "
            "give (batch, columns, width) and (batch, columns)"
        )
    if images.dim() != 2 or images.shape[1] != text.shape[2]:
        raise ValueError(
            f"images has shape {list(images.shape)}; give (image tokens, {text.shape[2]}), as wide as text"
        )
    if cursor.shape != text.shape[:1]:
        raise ValueError(
            f"cursor has shape {list(cursor.shape)}; give one cursor for each row, [{text.shape[0]}], "
            "starting from first_cursor()"
        )
    if cursor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cursor is {cursor.dtype}; give int32 or int64")
    if images.dtype != text.dtype or not text.is_floating_point():
        raise TypeError(f"text is {text.dtype} and images is {images.dtype}; give one floating-point dtype")
    for name, tensor in (("is_image", is_image), ("images", images), ("cursor", cursor)):
        if tensor.device != text.device:
            raise ValueError(f"{name} is on {tensor.device} and text on {text.device}; use one device")
