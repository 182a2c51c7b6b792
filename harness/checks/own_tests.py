"""A package's existing tests, run against both releases."""

from collections.abc import Sequence
from pathlib import Path

from harness.report.model import Finding, Status, finding_id
from harness.worker.process import Worker, WorkerDied

_WAIT = 300.0
"""For one test."""
_Outcomes = dict[str, tuple[str, str]]


def _outcomes(worker: Worker, path: Path) -> _Outcomes:
    found: _Outcomes = {}
    while True:
        worker.send("tests", path=str(path.resolve()), done=list(found))
        try:
            while "partial" in (reply := worker.receive(_WAIT)):
                test, state, message = reply["partial"]
                found[test] = (state, message)
            return found
        except WorkerDied as death:
            running = [test for test, (state, _) in found.items() if state == "started"]
            found[running[0] if running else path.name] = ("failed", f"the process {death}")
            if not running:
                return found


def _status(old: str | None, new: str) -> Status:
    if new == "failed":
        return "pre-existing" if old == "failed" else "regressed"
    if new == "passed":
        return "fixed" if old == "failed" else "same"
    return "regressed" if old == "passed" else "not-checked"


def compare_tests(workers: Sequence[Worker], path: Path) -> list[Finding]:
    *before, after = (_outcomes(worker, path) for worker in workers)
    old = before[0] if before else {}

    def outcome(side: _Outcomes, test: str) -> tuple[str, str]:
        """A file that failed to import stands for the tests in it."""
        passed_inside = any(name.startswith(f"{test}::") for name in side)
        return (
            side.get(test)
            or side.get(test.split("::")[0])
            or ("passed" if passed_inside else "did not run", "")
        )

    findings = []
    for test in old | after:
        (was, _), (now, message) = outcome(old, test), outcome(after, test)
        status = _status(was if before else None, now)
        summary = now + f": {message}" * bool(message) + f" (before: {was})" * (bool(before) and was != now)
        # An id must tell apart tests whose names differ only in punctuation.
        name = f"{finding_id('numerics', 'test')}.{test}"
        checked = int("passed" in (was, now))
        findings.append(
            Finding(
                name,
                "numerics",
                test,
                "test",
                "",
                status,
                summary,
                cases=checked,
                expected_gap=status == "not-checked",
            )
        )
    return findings
