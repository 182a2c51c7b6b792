"""An op: the one declaration that drives comparisons, property tests, benchmarks and replays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Args = dict[str, Any]
"""Keyword arguments as plain data: None, bools, numbers, strings, tensor descriptions, and lists,
tuples and dicts of those. The oracle and the binding get them with real tensors in place."""

ASPECTS = ("forward", "backward")
DTYPES = ("float32", "float16", "bfloat16", "float64")


class Comparator(StrEnum):
    """How an output is held against its reference."""

    EXACT = "exact"
    ROUNDED = "rounded"
    QUANTISED = "quantised"
    RANDOM = "random"


@dataclass(frozen=True)
class Workload:
    """A size to time: `params` go to the op's `workload` function."""

    name: str
    params: Mapping[str, Any]
    _: KW_ONLY
    dtype: str = "float32"
    large: bool = False
    """Runs on a GPU only. The others must be small enough for the CPU device."""


@dataclass(frozen=True)
class Deep:
    """A small case that `--deep` stacks along dimension 0 until a tensor passes 2**31 elements.

    Stacking the arguments named in `stacked` must stack every output in the same way. Use an odd
    size, so that an address that wrapped around cannot land on a copy of the right value.
    """

    args: Args
    stacked: Sequence[str]


@dataclass(frozen=True)
class Op:
    """What an op computes, on which inputs, and what it promises."""

    name: str
    cases: SearchStrategy[Args]
    """Ordinary arguments. They should shrink towards the smallest call that does real work."""
    oracle: Callable[..., Any] | None = None
    """Plain dense torch that works in any dtype: it runs in float64 for the truth, and in the case's
    dtype for the error that plain torch makes. Gradients come from autograd. It returns a tensor, a
    plain value, or a tuple or dict of those; a NaN in it means "unspecified". Without an oracle the
    old release is the reference for the new one."""
    _: KW_ONLY
    classes: Mapping[str, SearchStrategy[Args]] = field(default_factory=dict)
    """Further input classes by name ("empty layout"). Each is always visited and judged apart."""
    refuses: Mapping[str, SearchStrategy[Args]] = field(default_factory=dict)
    """Invalid inputs by name. The right outcome is an error."""
    exact: Sequence[str] = ()
    """The aspects ("forward", "backward") that only move data and must be exact."""
    overwrites: Sequence[str] = ()
    """Arguments that the op may write to; "gradient" stands for the upstream gradients."""
    dtypes: Sequence[str] = ("float32", "float16", "bfloat16")
    """The first is the ordinary one."""
    tf32: bool = False
    """Whether float32 products may be rounded to tf32."""
    nonfinite: bool = False
    """Whether the oracle defines the result for infinite and NaN inputs."""
    observe: Callable[..., Any] | None = None
    """`observe(result, **args)` reduces the oracle's and the binding's result to what is compared."""
    workload: Callable[..., Args] | None = None
    """Builds the arguments for a `Workload` from its `params`."""
    workloads: Sequence[Workload] = ()
    least_work: Callable[..., tuple[int, int]] | None = None
    """`least_work(aspect, **args)`: the fewest bytes moved and floating-point operations, given real
    tensors. By default every input is read once, every output written once, and arithmetic is free."""
    deep: Deep | None = None
    program: str = ""
    """For a stateful op, the argument that is a list of steps, any of which can be left out. The result
    is then a list with an entry for each step."""
    gradients: Sequence[str] = ()
    """Arguments that hold gradients, as an optimizer's do. Their layouts vary apart from the inputs'."""
    comparators: Mapping[str, str] = field(default_factory=dict)
    """"exact", "rounded", "quantised" or "random", by a glob of outputs: `output`, `output.1`, a key of
    the result, or `gradient of x`. The default follows from the dtype and from how the reference behaves."""
    racy: bool = False
    """Whether the forward pass may race, as a scatter does in which any of several writes may win."""
    on_other_cards: Sequence[str] = ()
    """Classes in which a kernel's tiles are likely to depend on the card. Where changed code asks about the
    card, they are tried on other cards too, as ordinary cases always are."""

    def __post_init__(self) -> None:
        known_comparators = [str(each) for each in Comparator]
        if not isinstance(self.comparators, Mapping) or not set(self.comparators.values()) <= set(Comparator):
            raise ValueError(
                f"Op {self.name!r}: comparators={self.comparators!r} must map outputs to one of "
                f'{known_comparators}, as in {{"output": "quantised"}}'
            )
        strategies = [self.cases, *self.classes.values(), *self.refuses.values()]
        if not all(hasattr(strategy, "flatmap") for strategy in strategies):
            raise ValueError(
                f"Op {self.name!r}: cases, classes and refuses take Hypothesis strategies; "
                "call a @composite function to get one"
            )
        for argument, given, known in (("exact", self.exact, ASPECTS), ("dtypes", self.dtypes, DTYPES)):
            if not set(given) <= set(known):
                raise ValueError(f"Op {self.name!r}: {argument}={given!r} must be a list out of {known}")
        if not self.dtypes:
            raise ValueError(f"Op {self.name!r}: dtypes is empty; name at least one of {DTYPES}")
        for argument, given in (("overwrites", self.overwrites), ("gradients", self.gradients)):
            if isinstance(given, str):
                raise ValueError(f"Op {self.name!r}: {argument} takes a list, such as [{given!r}]")
        if not set(self.on_other_cards) <= set(self.classes):
            raise ValueError(
                f"Op {self.name!r}: on_other_cards={self.on_other_cards!r} must be a list out of its classes"
            )
        if self.workloads and self.workload is None:
            raise ValueError(f"Op {self.name!r}: workloads need a workload function to build their arguments")
