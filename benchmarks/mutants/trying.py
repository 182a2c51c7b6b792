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
from harness.report.model import Finding
from harness.request import Request, Side
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.worker.process import Pool

LONGER = 4
"""A fault that shows nothing is searched again with this many times the cases, and another seed."""
_MOST_OPS = 2


@dataclass(frozen=True)
class Result:
    release: str
    kind: str
    edit: str
    is_fault: bool
    regressed: bool
    differs: bool
    """Whether any case told the two copies apart, if only by a bit."""
    right_cause: bool
    peer_fails: bool
    said: str
    seconds: float


class Bench:
    def __init__(self, release: Release, suites: Suites, pool: Pool, scratch: Path, jobs: int | None) -> None:
        self.release, self.suites, self.pool, self.jobs = release, suites, pool, jobs
        self.original = copy_of(release, scratch)
        self._peer_passes: dict[str, set[tuple[int, str]]] = {}

    def try_out(self, mutant: Mutant) -> Result:
        started, edit = time.monotonic(), mutant.edit
        with tempfile.TemporaryDirectory() as scratch:
            copy = copy_of(self.release, Path(scratch).resolve(), [edit, *mutant.decoys])
            # One op's regression settles the verdict, so the others need only run while there is none.
            found = self._differences(copy, mutant.ops[:1])
            if not _regressed(found) and len(mutant.ops) > 1:
                found += self._differences(copy, mutant.ops[1:])
            regressions = _regressed(found)
            if mutant.is_fault and not found:
                found = self._differences(copy, mutant.ops[:_MOST_OPS], LONGER)
            peer_fails = bool(found or not mutant.is_fault) and self._peer_fails(copy, mutant.ops)
        right_cause = bool(regressions) and all(_blames(finding, edit) for finding in regressions)
        first = next((f for f in regressions if not _blames(f, edit)), None) or next(
            iter(regressions or found), None
        )
        causes = [(c.symbol, c.line, c.proven) for c in first.cause] if first and not right_cause else ""
        said = f"{first.id} {first.status}: {first.summary} {causes}".strip() if first else ""
        outcome = (bool(regressions), bool(found), right_cause, peer_fails, said)
        return Result(
            self.release.title, edit.kind, str(edit), mutant.is_fault, *outcome, time.monotonic() - started
        )

    def _differences(self, copy: Path, ops: Sequence[str], longer: int = 1) -> list[Finding]:
        sides = [Side(str(self.original)), Side(str(copy))]
        request = Request(sides, package=self.release.package, ops=ops, checks=["numerics"], device="cpu")
        request = dataclasses.replace(request, jobs=self.jobs, reproducers=False, out=copy / "report")
        if longer > 1:
            request = dataclasses.replace(request, seed=1, cases=longer * request.cases, explain=False)
        comparison = compare(make_plan(request), pool=self.pool)
        report = comparison.report
        if comparison.interrupted:
            raise KeyboardInterrupt
        if broken := report.new.broken or (report.old and report.old.broken):
            raise RuntimeError(f"A copy does not import, so its edit is no fair test: {broken}")
        return [f for f in report.findings if f.status in ("regressed", "fixed", "changed")]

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


def _regressed(found: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in found if finding.status == "regressed"]


def _blames(finding: Finding, edit: Edit) -> bool:
    """The planted hunk, proven, and no other."""
    return [(c.file, c.proven, edit.start[0] <= c.line <= edit.end[0]) for c in finding.cause] == [
        (edit.file, True, True)
    ]
