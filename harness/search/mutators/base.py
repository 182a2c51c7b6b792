"""What a mutator is, and what it may consult."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.cases.case import Case, Validity
from harness.cases.input_class import InputClass
from harness.judge.judgement import values_of
from harness.model.states import State
from harness.recording import sizes
from harness.search.change_hints import ChangeHints
from harness.search.corpus import Corpus
from harness.search.operands import Operands
from harness.search.runner import Runner
from harness.search.seeds.base import Seeds, Suits
from harness.suite.op import Args, Op
from harness.trial.prepare import Cost

USUAL_COST = Cost(seconds=10.0)
"""With no limit of work, so that a kernel which now loops for ever is seen to hang."""
COST_OF_RESIZING = Cost(work=2e9, seconds=1.0)
_FIRST_STEPS = 2
"""The second reads what the first one kept."""


@dataclass(frozen=True)
class Hints:
    seeds: Seeds
    corpus: Corpus
    runner: Runner
    change: ChangeHints
    form: str = ""
    """The binding's code path that is being searched."""
    modes: Sequence[str] = ()
    """The execution modes that the user asked for."""
    batch: int = 0
    """Of mixtures. Only a budget leaves time for more than the first."""
    start: Case | None = None
    """A case from the corpus, which then takes the place of the op's own seeds."""

    @property
    def op(self) -> Op:
        return self.seeds.op

    @property
    def runs_changed_code(self) -> bool:
        return self.change.is_run_by(self.corpus.ran, self.corpus.marks)

    @property
    def lines_to_reach(self) -> int:
        return self.change.lines_to_reach(self.corpus.ran, self.corpus.marks)

    @functools.cached_property
    def operands(self) -> Operands:
        """Of the comparisons that a seed makes. The first use costs a few runs."""
        seeds = resizable_seeds(InputClass(), self) or list(
            itertools.islice(any_seeds(InputClass(), self), 1)
        )
        in_form = [
            self.seeds.varied(each, input_class=each.input_class.combined_with(InputClass(form=self.form)))
            for each in seeds
        ]
        return Operands(self.runner, self.change, in_form[0] if in_form else None)

    def is_taken(self, case: Case, cost: Cost = COST_OF_RESIZING) -> bool:
        """Whether the old release gets its forward pass right. The case runs now, unless it has already."""
        forward = self.runner.run(case, cost).results.get(values_of("forward"))
        return bool(forward and forward.old and forward.old.state is State.RIGHT and forward.is_judged)


def any_seeds(input_class: InputClass, hints: Hints, suits: Suits | None = None) -> Iterator[Case]:
    if hints.start:
        is_suited = suits(hints.start.args) if suits else hints.seeds.takes(input_class, hints.start.args)
        return iter([hints.start] if is_suited else [])
    found = hints.seeds.candidates(input_class, hints.seeds.wanted(input_class, 1), suits)
    return (hints.seeds.case(InputClass(), args) for args in found)


def resizable_seeds(_: InputClass, hints: Hints) -> list[Case]:
    """A stateful op's cases are slow, so it gets only its first steps."""
    seeds = (
        [hints.start]
        if hints.start
        else [hints.seeds.case(InputClass(), args) for args in hints.seeds.resizable()]
    )
    return [hints.seeds.varied(each, first_steps(hints.op, each.args)) for each in seeds]


def first_steps(op: Op, args: Args) -> Args:
    return args | {op.program: args[op.program][:_FIRST_STEPS]} if op.program else args


def unchanged(case: Case, _: Hints) -> list[Case]:
    """For a class that says all there is to vary, such as a layout. It is applied as the tensors are made."""
    return [case]


@dataclass(frozen=True, eq=False)
class Mutator:
    """One kind of variation.

    The search gives each seed each class, and runs the cases that `mutate` makes of it.
    """

    classes: Callable[[Hints], Iterable[InputClass]]
    """Those that its cases are reported in. None at all if it has nothing to try on this op."""
    mutate: Callable[[Case, Hints], Iterable[Case]] = unchanged
    """Each case has run before the next is asked for."""
    seeds: Callable[[InputClass, Hints], Iterable[Case]] = any_seeds
    validity: Validity = Validity.ALWAYS
    cost: Cost = USUAL_COST
    share: int | None = 1
    """Of `--cases`: how many judged cases each class gets. None stands for all that there are."""
    names_its_cases: bool = True
    """False if its class only counts them, and each keeps the class that its seed has."""
    lists_gaps: bool = True
    """False for guesses that few ops take, such as an option's other value. Then a refusal is no news."""

    def labelled(self, seed: Case, input_class: InputClass, seeds: Seeds) -> Case:
        """The seed in this class, and no more certain to be valid than the mutator is."""
        label = input_class if self.names_its_cases else InputClass(form=input_class.form)
        less_certain = dataclasses.replace(seed, validity=max(seed.validity, self.validity))
        return seeds.varied(less_certain, input_class=seed.input_class.combined_with(label))


def is_resizable(args: Args) -> bool:
    return bool(sizes.movable(args))
