"""Runs the ordinary comparison on one mutant, and says what came of it."""

import dataclasses
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutants import peer
from benchmarks.mutants.edits import Edit
from benchmarks.mutants.planting import Mutant, copy_of, ordinary_cases
from harness.comparison.plan import make_plan
from harness.comparison.run import compare
from harness.model.finding import Finding
from harness.model.report import Report
from harness.project.request import PinnedTarget, Request
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.worker.process import Pool


@dataclass(frozen=True)
class Result:
    release: str
    kind: str
    edit: str
    label_key: str
    is_fault: bool
    regressed: bool
    differs: bool
    """Whether any case told the two copies apart, if only by a bit."""
    is_unchecked: bool
    """Whether the report says that the edited line never ran."""
    right_cause: bool
    peer_fails: bool | None
    """None for a recorded op, which has no oracle to be close to."""
    said: str
    seconds: float


class Bench:
    def __init__(self, release: Release, suites: Suites, pool: Pool, scratch: Path, usual: Request) -> None:
        self.release = release
        self.suites = suites
        self.pool = pool
        self.usual = usual
        """What the requests for all its mutants share."""
        self.original = copy_of(release, scratch)
        self._peer_passes: dict[str, set[tuple[int, str]]] = {}

    def try_out(self, mutant: Mutant) -> Result:
        started = time.monotonic()
        edit = mutant.edit
        with tempfile.TemporaryDirectory() as scratch:
            copy = copy_of(self.release, Path(scratch).resolve(), [edit, *mutant.decoys])
            # One op's regression settles the verdict, so the others need only run while there is none.
            reports = [self._compare(copy, mutant.ops[:1])]
            if not _with_status(reports, "regressed") and len(mutant.ops) > 1:
                reports.append(self._compare(copy, mutant.ops[1:]))
            peer_fails = None if self.usual.programs else self._peer_fails(copy, mutant.ops)
        regressions = _with_status(reports, "regressed")
        differences = _with_status(reports, "regressed", "fixed", "changed")
        misblamed = [finding for finding in regressions if not _blames(finding, edit)]
        said = ""
        if differences:
            first = [*misblamed, *regressions, *differences][0]
            said = f"{first.id} {first.status}: {first.summary}"
        if misblamed:
            said += f" {[(each.symbol, each.line, each.proven) for each in misblamed[0].cause]}"
        return Result(
            self.release.title,
            edit.kind,
            str(edit),
            edit.label_key,
            mutant.is_fault,
            regressed=bool(regressions),
            differs=bool(differences),
            is_unchecked=all(_never_ran(report, edit) for report in reports),
            right_cause=bool(regressions) and not misblamed,
            peer_fails=peer_fails,
            said=said,
            seconds=time.monotonic() - started,
        )

    def _compare(self, copy: Path, ops: Sequence[str]) -> Report:
        sides = [PinnedTarget(str(self.original)), PinnedTarget(str(copy))]
        request = dataclasses.replace(self.usual, sides=sides, ops=ops, out=copy / "report")
        comparison = compare(make_plan(request), pool=self.pool)
        report = comparison.report
        if comparison.interrupted:
            raise KeyboardInterrupt
        broken = report.new.broken or (report.old and report.old.broken)
        if broken:
            raise RuntimeError(f"A copy does not import, so its edit is no fair test: {broken}")
        return report

    def _peer_fails(self, copy: Path, ops: Sequence[str]) -> bool:
        """Only what the original passes counts, as a test's author would have dropped the rest."""
        for op in ops:
            cases = ordinary_cases(self.suites, self.release.package, op)
            if op not in self._peer_passes:
                self._peer_passes[op] = peer.passes(
                    dataclasses.replace(self.release, root=self.original), cases
                )
            if self._peer_passes[op] - peer.passes(dataclasses.replace(self.release, root=copy), cases):
                return True
        return False


def _with_status(reports: Sequence[Report], *statuses: str) -> list[Finding]:
    return [finding for report in reports for finding in report.findings if finding.status in statuses]


def _never_ran(report: Report, edit: Edit) -> bool:
    """A statement is known by its first line, which may be above the edit's."""
    return any(
        (each.file, each.symbol) == (edit.file, edit.symbol) and min(each.lines) <= edit.end[0]
        for each in report.unchecked
    )


def _blames(finding: Finding, edit: Edit) -> bool:
    """The planted hunk, proven, and no other."""
    return [(c.file, c.proven, edit.start[0] <= c.line <= edit.end[0]) for c in finding.cause] == [
        (edit.file, True, True)
    ]
