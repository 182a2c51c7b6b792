"""The first bad release, or the first bad commit, between a good one and a bad one."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.version import Version

from harness.common.errors import HarnessError, UsageError, first_line
from harness.explain.replay import is_of_a_recording, saved_case
from harness.model.finding import Finding
from harness.model.report import Report
from harness.model.states import Status, Verdict
from harness.project.programs import Programs
from harness.project.request import PinnedTarget, Request
from harness.recording import file
from harness.report import store
from harness.targets import git
from harness.targets.spec import Origin, Spec


def between(good: Spec, bad: Spec, request: Request) -> list[str]:
    """The targets after `good`, up to and including `bad`."""
    if good.kind is bad.kind is Origin.GIT and not good.place and not bad.place:
        first, last = (git.commit_of(Path.cwd(), spec.wanted) for spec in (good, bad))
        commits = git.git(Path.cwd(), "rev-list", "--first-parent", "--reverse", f"{first}..{last}")
        steps = [f"git:{commit}" for commit in commits.split()]
    elif all(spec.kind is Origin.INDEX and spec.wanted.startswith("==") for spec in (good, bad)):
        low, high = (Version(spec.wanted.removeprefix("==")) for spec in (good, bad))
        inner = [
            v for v in request.index.versions(good.package or "") if low < v < high and not v.is_prerelease
        ]
        steps = [f"{good.package}=={version}" for version in (*inner, high) if low < high]
    else:
        raise UsageError("Give two versions, or two refs of this repository (git:A git:B).")
    if not steps:
        raise UsageError("The first target must come before the second.")
    return steps


def first_bad(count: int, is_bad: Callable[[int], bool | None]) -> range:
    """The steps that could be the first bad one; the last step is known to be bad. None skips a step."""
    low = 0
    high = count - 1
    skipped = set[int]()
    while untried := [step for step in range(low, high) if step not in skipped]:
        step = untried[len(untried) // 2]
        answer = is_bad(step)
        if answer is None:
            skipped.add(step)
        elif answer:
            high = step
        else:
            low = step + 1
    return range(low, high + 1)


def ends_of(report: Report) -> tuple[str, str]:
    """The good and the bad target, for a report of two versions or of two commits."""
    if report.old is None:
        raise UsageError("This report checks one target alone. Name GOOD and BAD as well.")
    good, bad = (side.label for side in (report.old, report.new))
    if good.startswith("git:"):
        return good, bad if bad.startswith("git:") else "git:HEAD"
    if (good, bad) != (report.old.version, report.new.version):
        raise UsageError(f"The report compares {good} with {bad}, which are no versions. Name GOOD and BAD.")
    return f"{report.package}=={good}", f"{report.package}=={bad}"


@dataclasses.dataclass(frozen=True)
class Bisection:
    """Each step is compared with the good target, and is bad if it has a regression that the bad one has.

    A step runs only the cases that showed the regression. A bug can grow, so that its smallest case no longer
    fails where it began: the last step that they call good therefore gets the whole search.
    """

    request: Request
    pattern: str
    """Of the ids of the regressions that count."""
    compare: Callable[[Request, str], Path]
    """Takes a request and what to call it, and returns where its report is."""
    say: Callable[[str], None]

    def first_bad(self, steps: Sequence[str], saved: Path | None = None) -> list[str]:
        """More than one if some could not be checked. `saved` is a report that has the regression."""
        path = saved or self._against(self.request, steps[-1], "the two ends")
        report = store.load(path)
        wanted = self._regressions(report)
        if not wanted:
            where = "is in that report" if saved else "lies between these two"
            raise HarnessError(report.new.broken or f"No such regression {where}. See `harness compare`.")
        ids = {finding.id for finding in wanted}
        whole = self._narrowed(wanted)
        if saved and any(map(is_of_a_recording, wanted)) and not whole.programs:
            whole = dataclasses.replace(whole, programs=Programs(calls=[saved.with_name(store.CALLS)]))
        quick = self._replaying(wanted, path.parent)
        if quick and not self._is_bad(quick, steps[-1], ids, "the bad end"):
            quick = None  # Its cases do not fail every time, or not here.
        if saved and not quick and not self._is_bad(whole, steps[-1], ids, "the bad end"):
            raise HarnessError(f"{steps[-1]} does not have that report's regression. Name GOOD and BAD.")
        more = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
        self.say(f"{steps[-1]}: bad ({min(ids)}{more})")

        found = self._search(quick or whole, steps, ids)
        if (
            quick
            and found.start
            and self._tell(whole, steps[found.start - 1], ids, "the last good one, in full")
        ):
            found = self._search(whole, steps[: found.start], ids)
        return [steps[step] for step in found]

    def _search(self, request: Request, steps: Sequence[str], ids: set[str]) -> range:
        numbers = itertools.count(1)
        about = (len(steps) - 1).bit_length()
        return first_bad(
            len(steps),
            lambda step: self._tell(request, steps[step], ids, f"step {next(numbers)} of about {about}"),
        )

    def _regressions(self, report: Report) -> list[Finding]:
        return [
            finding
            for finding in report.findings
            if finding.status is Status.REGRESSED and fnmatch.fnmatchcase(finding.id, self.pattern)
            if not self.request.ops or not finding.case or _is_among(finding.op, self.request.ops)
        ]

    def _narrowed(self, wanted: Sequence[Finding]) -> Request:
        if not all(finding.case for finding in wanted):
            return self.request
        ops = sorted({finding.op for finding in wanted})
        return dataclasses.replace(self.request, ops=ops, machine_code=False)

    def _replaying(self, wanted: Sequence[Finding], folder: Path) -> Request | None:
        """None if no regression has a case, as a slowdown has none."""
        chosen = {(finding.op, finding.aspect): finding for finding in reversed(wanted) if finding.case}
        if not chosen:
            return None
        is_recorded = any(map(is_of_a_recording, chosen.values()))
        recording = file.load(folder / store.CALLS) if is_recorded else None
        return dataclasses.replace(
            self._narrowed(list(chosen.values())),
            config=dataclasses.replace(self.request.config, programs=Programs()),
            programs=Programs(calls=[folder / store.CALLS] if is_recorded else []),
            checks=["numerics"],
            only_cases=[saved_case(finding, recording) for finding in chosen.values()],
        )

    def _against(self, request: Request, target: str, title: str) -> Path:
        step = dataclasses.replace(
            request,
            # A step that also changes code which no op runs is still good or bad.
            config=dataclasses.replace(request.config, fails_unchecked=False),
            sides=[request.sides[0], PinnedTarget(target)],
            explain=False,
            reproducers=False,
            is_current=False,
        )
        return self.compare(step, f"{target} ({title})")

    def _is_bad(self, request: Request, target: str, ids: set[str], title: str) -> bool:
        """Raises `HarnessError` if there is no telling."""
        report = store.load(self._against(request, target, title))
        is_bad = any(finding.id in ids for finding in self._regressions(report))
        if report.new.broken or (not is_bad and report.verdict is Verdict.INCOMPLETE):
            raise HarnessError(report.new.broken or f"{target} could not be checked")
        return is_bad

    def _tell(self, request: Request, target: str, ids: set[str], title: str) -> bool | None:
        try:
            is_bad = self._is_bad(request, target, ids, title)
        except UsageError:
            raise
        except HarnessError as error:
            self.say(f"{target}: skipped ({first_line(str(error))})")
            return None
        self.say(f"{target}: {'bad' if is_bad else 'good'}")
        return is_bad


def _is_among(op: str, globs: Sequence[str]) -> bool:
    """Whole or by the last part, as either may have its family or its module in front."""
    return any(
        fnmatch.fnmatchcase(op, glob) or fnmatch.fnmatchcase(op.rpartition(".")[2], glob.rpartition(".")[2])
        for glob in globs
    )
