"""What an op's cases have run so far, and which of them are worth starting further cases from."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.cases.case import Case
from harness.cases.option_values import Setting
from harness.changes.marks import Mark
from harness.model.states import State
from harness.recording import sizes
from harness.search.change_hints import ChangeHints
from harness.search.result_table import size
from harness.trial.record import Trial

_MOST_STARTS = 4


@dataclass(frozen=True)
class CorpusEntry:
    """A case that was judged, and did not regress."""

    case: Case
    marks: frozenset[Mark]
    configs: int
    options: tuple[Setting, ...]
    is_flawless: bool


@dataclass
class Corpus:
    entries: list[CorpusEntry] = field(default_factory=list)
    ran: set[str] = field(default_factory=set)
    """Functions of the releases, as `file::function`."""
    marks: set[Mark] = field(default_factory=set)
    tiles: set[int] = field(default_factory=set)
    emulated: bool = False
    kept_eager: bool = False
    returned_nothing: bool = True
    old_was_wrong: bool = False
    largest: Case | None = None
    """The largest ordinary case that launched a kernel without a GPU."""
    differing: Case | None = None
    """One that ran differently in the two releases."""
    _closer: list[Case] = field(default_factory=list)

    def note(self, trial: Trial, may_start: bool) -> None:
        case = trial.case
        self.ran |= trial.ran
        self.marks |= trial.marks
        self.tiles |= trial.tiles
        self.emulated |= trial.emulated
        self.kept_eager |= trial.kept_eager
        self.returned_nothing &= trial.returned_nothing or not trial.results
        self.old_was_wrong |= any(
            each.old and each.old.state is State.WRONG
            for topic, each in trial.results.items()
            if not topic.detail
        )
        if trial.emulated and case.input_class.is_ordinary:
            self.largest = max(case, self.largest or case, key=size)
        if trial.ran_differently and (self.differing is None or not trial.is_alike):
            self.differing = case if case.input_class.is_ordinary else self.differing or case
        # What regressed as it is would do so in any variation, which would then get the blame.
        if may_start and trial.is_judged and not trial.has_regressed:
            self.entries.append(
                CorpusEntry(case, trial.marks, trial.configs, trial.options, trial.is_flawless)
            )

    def note_closer(self, case: Case) -> None:
        """It turned a comparison on the way to changed code, so one more variation may get there."""
        self._closer.append(case)

    def starts(self, change: ChangeHints, form: str, searched: list[Case]) -> Iterator[Case]:
        """Cases that ran changed lines which no seed in `searched` did, and then those that came closer.

        Each must have been searched before the next is asked for, since that may add better ones.
        """
        searched = list(searched)
        for _ in range(_MOST_STARTS):
            entries = [each for each in self.entries if each.case.input_class.form == form]
            covered = {mark for each in entries if each.case in searched for mark in each.marks}
            # Of those that run the same lines, the last one stays: the plainest, and then the best to resize.
            ranked = sorted(
                entries,
                key=lambda each: (len(each.case.input_class.factors), sizes.ease(each.case.args)),
                reverse=True,
            )
            by_marks = {each.marks: each.case for each in ranked if sizes.largest(each.case.args)}
            left = {marks: change.lines_to_reach(self.ran, covered | marks) for marks in by_marks}
            best = min(reversed(left), key=left.__getitem__, default=None)
            if best is not None and left[best] < change.lines_to_reach(self.ran, covered):
                searched.append(by_marks[best])
            elif self._closer and change.lines_to_reach(self.ran, self.marks):
                searched.append(self._closer.pop(0))
            else:
                return
            yield searched[-1]
