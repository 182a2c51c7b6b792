"""Finds the hunks behind each finding by experiment: undo some, and try the finding again."""

import collections
import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.changes.files import MODULE_LEVEL
from harness.explain.experiments import (
    Subject,
    is_testable,
    recurs,
    undone_in,
)
from harness.explain.hunks import Hunk, HunkDiff
from harness.explain.minimise import minimise
from harness.explain.prebuilding import prebuilding
from harness.model.finding import Cause
from harness.model.states import Status
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.worker.process import Pool

# Counts rather than seconds, so that a run without a budget repeats exactly.
EXPERIMENTS_FOR_ONE = 40
EXPERIMENTS_IN_ALL = 80
_MOST_SUSPECTS = 8
_MOST_FILES = 200
"""Past this many changed files, only those that the case ran are searched."""


class _AllowanceSpent(Exception):
    pass


class Investigation:
    def __init__(self, suites: Suites, pool: Pool, old: Release, new: Release, deadline: float) -> None:
        self.suites = suites
        self.pool = pool
        self.deadline = deadline
        self.diff = HunkDiff(old, new)
        self.causes: dict[str, list[Cause]] = {}
        """By finding id."""
        self._old = pool.worker(old)
        self._allowance = self._left = EXPERIMENTS_IN_ALL

    def explain(self, subjects: Sequence[Subject], progress: Callable[[str], None]) -> None:
        pending = sorted(subjects, key=lambda s: (s.finding.status is not Status.REGRESSED, _is_timing(s)))
        first_tiers = (tuple(next(self._tiers(each), ())) for each in pending if not _is_timing(each))
        with prebuilding(self.diff, list(dict.fromkeys(first_tiers))[:EXPERIMENTS_IN_ALL], self.pool):
            self._explain(pending, progress)

    def _explain(self, pending: list[Subject], progress: Callable[[str], None]) -> None:
        given_up: dict[tuple[str, str, str], list[Hunk]] = {}
        testable = self._testable(pending)
        while pending:
            subject, *pending = pending
            finding = subject.finding
            progress(f"causes: {finding.op}")
            # One fruitless search speaks for its like.
            like = (finding.op, finding.kind, finding.status)
            tiers = list(self._tiers(subject))
            hunks = given_up.get(like, next(iter(tiers), []))
            proven = False
            if like not in given_up and finding.id in testable:
                hunks, proven = self._search(subject, tiers, progress)
            if not proven:
                if finding.id in testable:
                    given_up[like] = hunks
                self.causes[finding.id] = self._suspects(hunks, subject)
                continue
            # Most findings share a cause, and one experiment can show that for all of them.
            others = [
                s
                for s in pending
                if bool(s.benchmark) == bool(subject.benchmark) and s.finding.id in testable
                # Each finding in a script takes a run of it, which is spent only where it is likely to tell.
                if not s.in_script or subject.in_script or s.finding.op == finding.op
            ]
            self._allowance = 1
            explained = [subject]
            with contextlib.suppress(_AllowanceSpent):
                explained += [s for s, undone in zip(others, self._try(hunks, others), strict=True) if undone]
            self.causes |= {s.finding.id: [hunk.cause(proven=True) for hunk in hunks] for s in explained}
            pending = [s for s in pending if s.finding.id not in self.causes]
        self._old.stop()

    def _testable(self, subjects: Sequence[Subject]) -> set[str]:
        """The ids of the findings that an experiment can decide."""
        new = self.pool.worker(self.diff.release)

        def is_reliable(subject: Subject) -> bool:
            in_time = time.monotonic() < self.deadline
            return not subject.flaky or (in_time and recurs(self.suites, self._old, new, subject))

        try:
            return {s.finding.id for s in subjects if is_testable(s.finding) and is_reliable(s)}
        finally:
            new.stop()

    def _tiers(self, subject: Subject) -> Iterator[list[Hunk]]:
        """Ever wider sets of hunks: in the bodies of what ran, in all of it, in its files, and everywhere."""
        in_files = self.diff.hunks({name.partition("::")[0] for name in subject.ran})
        in_code = [hunk for hunk in in_files if hunk.symbol == MODULE_LEVEL or _ran(hunk, subject)]
        everywhere = self.diff.hunks(self.diff.files) if len(self.diff.files) <= _MOST_FILES else []
        size = 0
        for tier in ([hunk for hunk in in_code if hunk.in_body], in_code, in_files, everywhere):
            if len(tier) > size:
                size = len(tier)
                yield tier

    def _search(
        self, subject: Subject, tiers: list[list[Hunk]], progress: Callable[[str], None]
    ) -> tuple[list[Hunk], bool]:
        """The fewest hunks seen to undo the finding, and whether none of them can be spared."""
        self._allowance = most = min(EXPERIMENTS_FOR_ONE, self._left)
        best = next(iter(tiers), [])
        answers: dict[tuple[Hunk, ...], bool] = {}

        def suffices(hunks: Sequence[Hunk]) -> bool:
            nonlocal best
            key = tuple(hunks)
            if key not in answers:
                self.causes[subject.finding.id] = self._suspects(best, subject)  # In case of an interruption.
                progress(f"causes: {subject.finding.op}, {len(answers)} of at most {most} experiments")
                answers[key] = self._try(hunks, [subject])[0]
                best = list(hunks) if answers[key] else best
            return answers[key]

        def groups_suffice(groups: Sequence[list[Hunk]]) -> bool:
            return suffices([hunk for group in groups for hunk in group])

        with contextlib.suppress(_AllowanceSpent):
            for tier in tiers:
                if suffices(tier):
                    # By file and by function first: hunks that belong together break the code when split.
                    for key in (lambda h: h.file, lambda h: (h.file, h.symbol)):
                        minimise(
                            [[h for h in best if key(h) == k] for k in dict.fromkeys(map(key, best))],
                            groups_suffice,
                        )
                    return minimise(best, suffices), True
        return best, False

    def _try(self, hunks: Sequence[Hunk], subjects: Sequence[Subject]) -> list[bool]:
        if not subjects:
            return []
        if min(self._allowance, self._left) <= 0 or time.monotonic() > self.deadline:
            raise _AllowanceSpent
        self._allowance = self._allowance - 1
        self._left = self._left - 1
        with tempfile.TemporaryDirectory() as folder:
            undone = self.diff.undone(hunks, Path(folder).resolve())
            self.pool.treat_as(undone, self.diff.release)
            return undone_in(self.suites, self._old, undone, subjects)

    def _suspects(self, hunks: list[Hunk], subject: Subject) -> list[Cause]:
        """What ran comes first, and each function gets one place before any gets a second."""
        turns: dict[tuple[str, str], Iterator[int]] = collections.defaultdict(itertools.count)
        rank = {hunk: (not _ran(hunk, subject), next(turns[hunk.file, hunk.symbol])) for hunk in hunks}
        likeliest = sorted(hunks, key=rank.__getitem__)[:_MOST_SUSPECTS]
        return [hunk.cause(proven=False) for hunk in likeliest] + [
            Cause(f, "compiled code") for f in self.diff.compiled
        ]


def _ran(hunk: Hunk, subject: Subject) -> bool:
    return f"{hunk.file}::{hunk.symbol}" in subject.ran


def _is_timing(subject: Subject) -> bool:
    return subject.finding.measurement is not None and subject.finding.measurement.noise is not None
