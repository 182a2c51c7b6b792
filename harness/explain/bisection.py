"""The first bad release, or the first bad commit, between a good one and a bad one."""

import dataclasses
import fnmatch
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.version import Version

from harness.errors import HarnessError, UsageError
from harness.report.model import Report, Status, Verdict
from harness.request import Request, Side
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


def bisect(
    request: Request,
    steps: Sequence[str],
    pattern: str,
    compare: Callable[[Request], Report],
    say: Callable[[str], None],
) -> list[str]:
    """Each step is compared with the good target, and is bad if it has a regression that the bad one has."""

    # A step that also changes code which no op runs is still good or bad.
    config = dataclasses.replace(request.config, fails_unchecked=False)

    def against(target: str) -> Report:
        return compare(
            dataclasses.replace(
                request,
                config=config,
                sides=[request.sides[0], Side(target)],
                explain=False,
                reproducers=False,
                is_current=False,
            )
        )

    def regressions(report: Report) -> set[str]:
        return {
            f.id
            for f in report.findings
            if f.status is Status.REGRESSED and fnmatch.fnmatchcase(f.id, pattern)
        }

    ends = against(steps[-1])
    wanted = regressions(ends)
    if not wanted:
        raise HarnessError(
            ends.new.broken or "No such regression lies between these two. See `harness compare`."
        )
    say(f"{steps[-1]}: bad ({min(wanted)}{f' and {len(wanted) - 1} more' * (len(wanted) > 1)})")

    def is_bad(step: int) -> bool | None:
        try:
            report = against(steps[step])
        except UsageError:
            raise
        except HarnessError as error:
            say(f"{steps[step]}: skipped ({str(error).splitlines()[0]})")
            return None
        answer = bool(regressions(report) & wanted)
        if report.new.broken or (not answer and report.verdict is Verdict.INCOMPLETE):
            say(
                f"{steps[step]}: skipped ({(report.new.broken or 'it could not be checked').splitlines()[0]})"
            )
            return None
        say(f"{steps[step]}: {'bad' if answer else 'good'}")
        return answer

    return [steps[step] for step in first_bad(len(steps), is_bad)]
