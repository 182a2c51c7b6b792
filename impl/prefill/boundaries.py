"""Where to cut a batch of prompts. All rows are cut at the same columns."""

from bisect import bisect_right
from itertools import pairwise

from torch import Tensor

from impl.prefill.merge import check_mask


def plan_boundaries(is_image: Tensor, chunk_size: int, *, bidirectional: bool) -> list[int]:
    """The columns `[0, ..., length]` that bound the fewest chunks of at most `chunk_size` columns.

    With `bidirectional`, an image's tokens attend to its later ones, which a later chunk would hide from
    them, so no boundary falls inside a run of placeholders. That reads `is_image` on the host.
    """
    check_mask("is_image", is_image)
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"chunk_size={chunk_size!r}: give a whole number of columns, at least 1")
    length = is_image.shape[1]
    if not bidirectional or not length:
        return [*range(0, length, chunk_size), length]
    is_image = is_image.cpu()
    joined = is_image[:, :-1] & is_image[:, 1:]
    allowed = [0, *((~joined.any(0)).nonzero()[:, 0] + 1).tolist(), length]
    start, stop = max(pairwise(allowed), key=lambda span: span[1] - span[0])
    if stop - start > chunk_size:
        raise ValueError(_why_not(joined, start, stop, chunk_size))
    boundaries = [0]
    while boundaries[-1] < length:
        boundaries.append(allowed[bisect_right(allowed, boundaries[-1] + chunk_size) - 1])
    return boundaries


def _why_not(joined: Tensor, start: int, stop: int, chunk_size: int) -> str:
    between = joined[:, start : stop - 1]
    if filled := between.all(1).nonzero()[:, 0].tolist():
        obstacle, other_way = f"an image of row {filled[0]} fills", ""
    else:
        obstacle = f"images of rows {between.any(1).nonzero()[:, 0].tolist()} overlap to fill"
        other_way = ", or put those rows in separate batches"
    return (
        f"chunk_size={chunk_size} is too small: {obstacle} columns {start} to {stop - 1}, and a boundary "
        f"inside a bidirectional image changes the answer. Use a chunk_size of at least {stop - start}"
        f"{other_way}."
    )
