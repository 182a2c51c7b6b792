"""The cases that follow an op's own classes in a comparison, to reach the code that those leave out.

None is promised to be valid, so only a difference between the releases counts.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from harness.cases import modes, values
from harness.cases.case import CALL, FILLED, THRESHOLD, Case, InputClass, specs
from harness.cases.options import OTHER_OPTIONS
from harness.checks.changed_lines import Lines
from harness.checks.numerics import production, thresholds
from harness.checks.numerics.binding_options import BindingOptions
from harness.checks.numerics.drawing import CaseSource
from harness.checks.numerics.prepare import applies, is_complete
from harness.checks.numerics.sources import Oracle
from harness.checks.steering import Steering
from harness.recording import sizes
from harness.suite.op import Args

_ASKS_FOR_THE_CARD = re.compile(
    r"capability|shared_mem|device_properties|device_name|ampere|hopper|blackwell", re.IGNORECASE
)
_INFINITY = re.compile(r"(\b|_)inf\b", re.IGNORECASE)
_OTHER_CARDS = ("sm_75", "sm_80", "sm_90")
_MOST_FURTHER_BASES = 2
_MOST_FOLLOWED = 3
_MOST_TESTED_VALUES = 3

Base = tuple[Args, list[int]]
"""Arguments, and which of their sizes to move."""


@dataclasses.dataclass(frozen=True)
class Reach:
    source: CaseSource
    steering: Steering
    form: str
    ran: Collection[str]
    lines: Lines
    tiles: Collection[int]
    runs: Sequence[tuple[Case, Lines]]
    options: BindingOptions
    """These five are the search's own, and grow as it runs the cases."""
    _resized: list[Args] = dataclasses.field(default_factory=list)

    def cases(self, emulated_card: str | None) -> Iterator[Case]:
        """Each must have run before the next is asked for. `emulated_card` is None on a GPU."""
        yield from self._at_thresholds(self._usual_bases())
        yield from self._stacked_past_thresholds()
        yield from self._steps_past_thresholds()
        yield from self._lists_past_thresholds()
        yield from self._with_tested_gradients()
        yield from self._with_masked_rows()
        yield from self._with_other_options()
        yield from self._at_thresholds(self._further_bases())
        if emulated_card:
            yield from self._on_other_cards(emulated_card)
            yield from self._at_production_size()

    def _at_thresholds(self, bases: Iterator[Base]) -> Iterator[Case]:
        changed, others = self.steering.thresholds(self.ran)
        targets = thresholds.sizes_to_try(changed, others, sorted(self.tiles, reverse=True)[:1])
        plain = InputClass(kind=THRESHOLD, form=self.form)
        slow = dataclasses.replace(plain, values=values.SLOW_DECAY)
        for base, movable in bases:
            self._resized.append(base)
            for input_class, resized in (
                (plain, thresholds.at_sizes(base, movable, targets)),
                (plain, thresholds.in_the_other_dimensions(base, movable, changed)),
                (slow, thresholds.at_sizes(base, movable, thresholds.OF_A_RECURRENCE)),
            ):
                yield from filter(
                    self._is_affordable, (self.source.case(input_class, each) for each in resized)
                )

    def _is_affordable(self, case: Case) -> bool:
        op = self.source.op
        if sizes.largest(case.args) > sizes.AFFORDABLE or not applies(op, case):
            return False
        return not op.oracle or (is_complete(op, case) and thresholds.suits_the_oracle(op, case))

    def _usual_bases(self) -> Iterator[Base]:
        moved: set[frozenset[sizes.Axis]] = set()
        for args in self.source.resizable():
            by_axes = {sizes.axes_of(args, size): size for size in sizes.movable(args)}
            yield args, [size for axes, size in by_axes.items() if axes not in moved]
            moved.update(by_axes)

    def _further_bases(self) -> Iterator[Base]:
        """Arguments whose options lead to changed lines that the usual ones miss."""
        op = self.source.op
        kinds = ("", OTHER_OPTIONS, *op.classes)
        others: dict[frozenset[tuple[str, int]], Args] = {}
        # Of those that run the same lines, the last one stays: the smallest with both rows and a width.
        for case, lines in sorted(self.runs, key=lambda run: sizes.ease(run[0].args), reverse=True):
            is_valid = case.input_class.kind in kinds and case.input_class.form == self.form
            if is_valid and sizes.movable(case.args) and sizes.largest(case.args) and not op.program:
                others[frozenset(lines)] = case.args
        covered: set[tuple[str, int]] = set()
        for _ in range(_MOST_FURTHER_BASES):
            covered.update(*(lines for case, lines in self.runs if case.input_class.kind == THRESHOLD))
            missing = {lines: self.steering.lines_to_reach(self.ran, covered | lines) for lines in others}
            best = min(others, key=lambda lines: (missing[lines], sizes.ease(others[lines])), default=None)
            if best is None or missing[best] == self.steering.lines_to_reach(self.ran, covered):
                return
            covered |= best
            yield others[best], sizes.movable(others[best])

    def _stacked_past_thresholds(self) -> Iterator[Case]:
        """An op with literal tensors has no size that can move by itself, so its cases are stacked."""
        op = self.source.op
        if not op.deep or not op.oracle or any(map(sizes.movable, self.source.resizable())):
            return
        changed, _ = self.steering.thresholds(self.ran)
        # An old bug in the deep case would hide a new one. Nothing promises that the other can be stacked.
        for args in (op.deep.args, *self.source.pool(InputClass())[:1]):
            case = self.source.case(InputClass(mode=modes.STACKED, form=self.form), args)
            if is_complete(op, case) and specs(args).keys() >= set(op.deep.stacked):
                for copies in thresholds.copies_to_try(dataclasses.replace(op.deep, args=args), changed):
                    yield dataclasses.replace(case, copies=copies)

    def _steps_past_thresholds(self) -> Iterator[Case]:
        """A stateful op's cases are slow, so it gets its first steps, and only for numbers that changed."""
        op = self.source.op
        changed, _ = self.steering.thresholds(self.ran)
        if not op.program or not changed:
            return
        plain = InputClass(kind=THRESHOLD, form=self.form)
        for case in itertools.islice(self.source.candidates(InputClass(form=self.form), 1), 1):
            base = thresholds.first_steps(op, case.args)
            resized = thresholds.at_sizes(base, sizes.movable(base), [number + 1 for number in changed[:2]])
            yield from filter(self._is_affordable, (self.source.case(plain, args) for args in resized))

    def _lists_past_thresholds(self) -> Iterator[Case]:
        """For an op that takes many tensors at once, as an optimizer does."""
        op = self.source.op
        changed, _ = self.steering.thresholds(self.ran)
        if not changed or not op.oracle:
            return
        args = thresholds.with_longer_lists(op, self.source.pool(InputClass()), changed[0])
        if args:
            case = self.source.case(InputClass(kind=THRESHOLD, form=self.form), args)
            if is_complete(op, case) and thresholds.oracle_takes(Oracle(op, self.source.suites), case):
                yield case

    def _with_other_options(self) -> Iterator[Case]:
        words = self.steering.words(self.ran)
        tries_all = self.steering.branches_within_a_line(self.ran)
        first_to_run: list[Case] = []

        def missing() -> int:
            return self.steering.lines_to_reach(self.ran, self.lines)

        def is_wanted(option: str) -> bool:
            # A line that always runs can be wrong only with an option, as one that ignores it is.
            return tries_all or missing() > 0 or self.steering.changed_code_mentions(self.ran, option)

        def watched(cases: Iterator[Case]) -> Iterator[Case]:
            for case in cases:
                before = missing()
                yield case
                if missing() < before and (CALL in case.args or case.input_class.option):
                    first_to_run.append(case)

        yield from watched(self.source.other_options(self.form, words, is_wanted))
        yield from watched(self.options.varied(self.form, words, is_wanted))
        # The list grows where a line takes two options.
        for case in itertools.islice(first_to_run, _MOST_FOLLOWED):
            if case.input_class.option:
                yield from self.options.further_with(case)
            else:
                yield from watched(self.source.further_with(case, words, lambda _: missing() > 0))
        yield from self.source.invalid_options(is_wanted)
        yield from self.options.invalid(self.form, is_wanted)

    def _with_tested_gradients(self) -> Iterator[Case]:
        """`loss.backward()` sends exactly 1, which has a path of its own in many losses. No draw hits it."""
        for value in self.steering.tested_values(self.ran)[:_MOST_TESTED_VALUES]:
            filled = InputClass(gradient=f"{FILLED}{value}", form=self.form)
            cases = (case for case in self.source.candidates(filled, 1) if applies(self.source.op, case))
            yield from itertools.islice(cases, 1)

    def _with_masked_rows(self) -> Iterator[Case]:
        if self.steering.changed_files_match(self.ran, _INFINITY) and not self.source.op.program:
            masked = InputClass(values=values.MASKED_ROW, form=self.form)
            wanted = 2 * self.source.cases
            yield from itertools.islice(self.source.candidates(masked, wanted), wanted)

    def _on_other_cards(self, usual: str) -> Iterator[Case]:
        if not self.steering.changed_files_match(self.ran, _ASKS_FOR_THE_CARD):
            return
        cases = list(self.source.for_another_card(self.form))
        for card in _OTHER_CARDS:
            for case in cases if card != usual else ():
                yield dataclasses.replace(
                    case, input_class=dataclasses.replace(case.input_class, mode=modes.ON_CARD + card)
                )

    def _at_production_size(self) -> Iterator[Case]:
        at_size = InputClass(mode=modes.PRODUCTION, form=self.form)
        scaled = [args for base in self._resized for args in production.scaled_up(base)]
        if self.source.op.deep and not scaled:
            scaled = [self.source.op.deep.args]
        for args in scaled:
            yield self.source.case(at_size, args)
        for base in self._resized if self.steering.is_changed(self.ran) else ():
            for layout, args in production.with_long_inner_strides(base):
                yield self.source.case(dataclasses.replace(at_size, inputs=layout), args)
