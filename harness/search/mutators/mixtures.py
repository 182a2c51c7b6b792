"""Cases that vary several things at once, for faults that need two triggers."""

import itertools
from collections.abc import Iterator

from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.cases.layouts import GRADIENT_LAYOUTS, INPUT_LAYOUTS
from harness.model.finding import MIXED
from harness.search.mutators.base import Hints, Mutator
from harness.search.seeds.base import Seeds

_SHARE = 4
_FURTHER_BATCHES = 4
_CHANCE_OF_A_FACTOR = 0.6


def mixtures(seeds: Seeds, batch: int) -> Iterator[Case]:
    chance = seeds.chance(f"mix {batch}")
    factors = [
        [InputClass(dtype=name) for name in seeds.dtypes],
        [each for each in seeds.value_classes if not (each.dtype or each.chooses_gradient_values)],
        [InputClass(inputs=name) for name in INPUT_LAYOUTS],
        [InputClass(gradient=name) for name in GRADIENT_LAYOUTS],
    ]
    for case in seeds.fresh(batch, _SHARE * seeds.cases):
        for choices in factors:
            # One factor that changes nothing about these arguments would rule out the whole case.
            mixed = [case.input_class.combined_with(each) for each in choices]
            possible = [each for each in mixed if seeds.takes(each, case.args)]
            if possible and chance.random() < _CHANCE_OF_A_FACTOR:
                case = seeds.varied(case, input_class=chance.choice(possible))
        yield case


def _further(_: InputClass, hints: Hints) -> Iterator[Case]:
    """A strategy draws its op's options, so more draws are the way to lines that need others."""
    batches = (mixtures(hints.seeds, -1 - number) for number in range(_FURTHER_BATCHES))
    return itertools.takewhile(lambda _: hints.lines_to_reach, itertools.chain.from_iterable(batches))


MIXTURES = Mutator(
    lambda _: [InputClass(MIXED)],
    seeds=lambda _, hints: mixtures(hints.seeds, hints.batch),
    share=None,
    names_its_cases=False,
    lists_gaps=False,
)
FURTHER_DRAWS = Mutator(
    lambda hints: [InputClass(MIXED)] if hints.lines_to_reach and not hints.start else [],
    seeds=_further,
    share=None,
    names_its_cases=False,
    lists_gaps=False,
)
