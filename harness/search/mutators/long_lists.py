"""Lists with more tensors than a number in changed code, for an op such as an optimizer."""

from collections.abc import Iterator, Sequence

from harness.cases.case import Case, Validity
from harness.cases.input_class import THRESHOLD, InputClass
from harness.cases.tensors import input_values
from harness.common.errors import UsageError
from harness.judge.reference_source import Oracle, widened
from harness.search.mutators.base import Hints, Mutator, first_steps
from harness.suite.op import Args, Op
from harness.suite.tensors import Floats
from harness.trial.prepare import is_complete

_MOST_TENSORS = 2048
_DRAWS = 16
"""Enough to see which lists vary in length."""


def _classes(hints: Hints) -> list[InputClass]:
    return (
        [InputClass(THRESHOLD)]
        if hints.op.oracle and not hints.start and hints.operands.changed_sizes
        else []
    )


def _seeds(input_class: InputClass, hints: Hints) -> Iterator[Case]:
    drawn = list(hints.seeds.candidates(InputClass(), _DRAWS))
    args = _with_longer_lists(hints.op, drawn, hints.operands.changed_sizes[0])
    if args:
        case = hints.seeds.case(input_class, args)
        if is_complete(hints.op, case) and _oracle_takes(Oracle(hints.op, hints.seeds.suites), case):
            yield case


def _with_longer_lists(op: Op, drawn: Sequence[Args], number: int) -> Args | None:
    """The first of these draws, with more tensors than that in each list whose length they vary."""

    def is_of_tensors(value: object) -> bool:
        return isinstance(value, list) and bool(value) and all(isinstance(each, Floats) for each in value)

    args = first_steps(op, drawn[0])
    names = [name for name in args if all(is_of_tensors(each.get(name)) for each in drawn)]
    lists = {name: args[name] for name in names if len({len(each[name]) for each in drawn}) > 1}
    steps = args[op.program] if op.program and op.program not in lists else []
    if not lists or number > _MOST_TENSORS or not all(map(is_of_tensors, steps)):
        return None
    longer = {name: tensors[:1] * (number + 1) for name, tensors in lists.items() if name != op.program}
    if op.program and steps:  # A step has an entry for each tensor.
        longer[op.program] = [step[:1] * (number + 1) for step in steps]
    return args | longer if longer else None


def _oracle_takes(oracle: Oracle, case: Case) -> bool:
    try:
        return oracle.evaluate(case, widened(input_values(case), oracle), {}) is not None
    except UsageError:  # No strategy drew these arguments, so that is no mistake in the suite.
        return False


LONG_LISTS = Mutator(_classes, seeds=_seeds, validity=Validity.IF_OLD_IS_SOUND)
