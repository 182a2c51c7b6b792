"""A call with one of its options set otherwise, whether it passes that option or leaves it out."""

import itertools
from collections.abc import Iterator

from harness.cases.case import Case, Validity
from harness.cases.input_class import InputClass
from harness.cases.option_values import INVALID_OPTION, OTHER_OPTIONS
from harness.recording import option_variants
from harness.search.affordable import is_affordable
from harness.search.mutators.base import Hints, Mutator, any_seeds

SHARE = 12


def is_wanted(option: str, hints: Hints) -> bool:
    """A line that always runs can be wrong only with an option, as one that ignores it is."""
    return hints.lines_to_reach > 0 or hints.change.mentions(hints.corpus.ran, option)


def _classes(kind: str, hints: Hints) -> list[InputClass]:
    return (
        [InputClass(kind)]
        if hints.change.leads_to_change(hints.corpus.ran) or hints.runs_changed_code
        else []
    )


def _other(case: Case, hints: Hints) -> Iterator[Case]:
    operands = hints.operands
    compared = option_variants.with_compared_numbers(case.args, operands.compared_with)
    drawn = itertools.chain(
        compared,
        (args for name, args in option_variants.varied(case.args, operands.words) if is_wanted(name, hints)),
    )
    cases = (hints.seeds.varied(case, args) for args in drawn)
    return (each for each in cases if not hints.op.oracle or is_affordable(hints.op, each))


def _invalid(case: Case, hints: Hints) -> Iterator[Case]:
    return (
        hints.seeds.varied(case, args)
        for name, args in option_variants.invalid(case.args)
        if is_wanted(name, hints)
    )


OTHER = Mutator(
    lambda hints: _classes(OTHER_OPTIONS, hints),
    _other,
    lambda chosen, hints: itertools.islice(any_seeds(chosen, hints), 2),
    Validity.UNKNOWN,
    share=SHARE,
    lists_gaps=False,
)
INVALID = Mutator(
    lambda hints: [] if hints.start else _classes(INVALID_OPTION, hints),
    _invalid,
    lambda chosen, hints: itertools.islice(any_seeds(chosen, hints), 1),
    Validity.UNKNOWN,
    share=None,
    lists_gaps=False,
)
