"""From a case's layout of queries and keys to a package's, and back."""

from collections.abc import Callable, Sequence

from torch import Tensor


def viewed(x: Tensor, given: str, wanted: str) -> Tensor:
    """The same memory with its dimensions in another order, which is how a model passes it on."""
    return x if given == wanted else x.permute([given.index(dim) for dim in wanted])


def viewing(run: Callable[[], Sequence[Tensor]], given: str, wanted: str) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(viewed(each, given, wanted) for each in run())
