"""Runs a package's own pytest tests in its worker, where the release is already the one imported."""

from collections.abc import Callable
from typing import Any

import pytest


def run_tests(path: str, done: list[str], tell: Callable[[str, str, str], None]) -> None:
    """`tell(test, state, message)` is called as each starts and ends, so that a crash names its test."""
    skipped = set(done)

    class Reporter:
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if item.nodeid not in skipped]

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                tell(
                    report.nodeid,
                    "failed",
                    report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip(),
                )

        def pytest_runtest_logstart(self, nodeid: str) -> None:
            tell(nodeid, "started", "")

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                tell(report.nodeid, "failed", (crash.message if crash else "").split("\n")[0][:300])
            elif report.skipped or report.when == "call":
                tell(report.nodeid, report.outcome, "")

    # Without the project's addopts, which may hand the tests to other processes.
    flags = ["-q", "-o", "addopts=", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    pytest.main([path, *flags], plugins=[Reporter()])
