"""An option that the op's binding never sets, such as a `dim` that it leaves out.

The oracle knows nothing of that option, so only the old release and the laws judge these cases.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.cases import option_values
from harness.cases.case import CALL, Case, Validity
from harness.cases.input_class import InputClass
from harness.cases.option_values import INVALID_OPTION, OTHER_OPTIONS, Setting, Value
from harness.search.mutators.base import Hints, Mutator
from harness.search.mutators.options import SHARE, is_wanted
from harness.search.result_table import size

_SEEDS = {bool: 2, float: 2, str: 1}
"""Most words are none of an option's modes."""
_DRAWS_FOR_AN_AXIS = 32
"""It must suit the sizes, which few draws do."""


@dataclass
class _Option:
    values: dict[Value, None] = field(default_factory=dict)
    """Those that the op's own cases gave it."""
    seeds: list[Case] = field(default_factory=list)
    """Plain cases that have it, and that both releases get right."""


def _options(hints: Hints) -> dict[tuple[str, str], _Option]:
    """By the function's name and the option's. A recorded call has its options among its own arguments."""
    found: dict[tuple[str, str], _Option] = defaultdict(_Option)
    for entry in hints.corpus.entries:
        case = entry.case
        if CALL in case.args or case.input_class.option or case.input_class.form != hints.form:
            continue
        is_plain = case.input_class.without("dtype").is_unvaried and case.validity is Validity.ALWAYS
        for setting in entry.options:
            found[setting.option].values[setting.value] = None
            if entry.is_flawless and (case == hints.start if hints.start else is_plain):
                found[setting.option].seeds.append(case)
    return {key: option for key, option in found.items() if option.seeds}


def _other(_: InputClass, hints: Hints) -> Iterator[Case]:
    """Each option gets a case before any gets a second, and named modes come last."""
    ranked = []
    for (function, name), option in _options(hints).items():
        usual = next(iter(option.values))
        # A number that differs from case to case is the suite's to vary, and its oracle's to judge.
        if not is_wanted(name, hints) or (isinstance(usual, float) and len(option.values) > 1):
            continue
        for value in option_values.other_values(name, usual, hints.operands.words):
            if value in option.values:
                continue
            setting = Setting(function, name, value)
            kind = type(value)
            if kind is not int:
                seeds = enumerate(_largest(option.seeds, _SEEDS[kind]))
                ranked += [((kind is str, rank), _with(seed, setting, hints)) for rank, seed in seeds]
            elif not hints.start:
                drawn = itertools.islice(
                    hints.seeds.candidates(InputClass(), _DRAWS_FOR_AN_AXIS), _DRAWS_FOR_AN_AXIS
                )
                yield from (_with(hints.seeds.case(InputClass(), args), setting, hints) for args in drawn)
    ranked.sort(key=lambda each: each[0])
    yield from (case for _, case in ranked[: SHARE * hints.seeds.cases])


def _invalid(_: InputClass, hints: Hints) -> Iterator[Case]:
    for (function, name), option in _options(hints).items():
        seed = min(option.seeds, key=lambda case: (len(case.input_class.factors), size(case)))
        for value in (
            option_values.invalid_values(name, next(iter(option.values))) if is_wanted(name, hints) else ()
        ):
            yield _with(seed, Setting(function, name, value), hints)


def _largest(seeds: list[Case], count: int) -> list[Case]:
    """The largest cases, and then the largest in each other dtype."""
    seeds = sorted(seeds, key=size, reverse=True)
    by_dtype = {case.input_class.dtype: case for case in reversed(seeds) if case.input_class.dtype}
    usual = [case for case in seeds if not case.input_class.dtype][:count]
    return usual if count == 1 and usual else [*usual, *by_dtype.values()]


def _with(seed: Case, setting: Setting, hints: Hints) -> Case:
    return hints.seeds.varied(seed, input_class=seed.input_class.combined_with(InputClass(option=setting)))


OTHER = Mutator(
    lambda _: [InputClass(OTHER_OPTIONS)],
    seeds=_other,
    validity=Validity.UNKNOWN,
    share=None,
    names_its_cases=False,
    lists_gaps=False,
)
INVALID = Mutator(
    lambda hints: [] if hints.start else [InputClass(INVALID_OPTION)],
    seeds=_invalid,
    validity=Validity.UNKNOWN,
    share=None,
    lists_gaps=False,
)
