"""Runs a package's own pytest tests in its worker, where the release is already the one imported."""

from collections.abc import Callable
from typing import Any

import pytest

from harness.worker.failures import sendable
from harness.worker.messages import RunTests, TestEvent, TestState


def run_tests(request: RunTests, tell: Callable[[TestEvent], None]) -> None:
    """`tell` is called as each test starts and ends, so that a crash names its test."""
    skipped = set(request.skip)

    class Reporter:
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if item.nodeid not in skipped]

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                last_line = report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip()
                tell(TestEvent(report.nodeid, TestState.FAILED, sendable(last_line)))

        def pytest_runtest_logstart(self, nodeid: str) -> None:
            tell(TestEvent(nodeid, TestState.STARTED))

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                first_line = crash.message.split("\n")[0][:300] if crash else ""
                tell(TestEvent(report.nodeid, TestState.FAILED, sendable(first_line)))
            elif report.skipped or report.when == "call":
                tell(TestEvent(report.nodeid, TestState(report.outcome)))

    # Without the project's addopts, which may hand the tests to other processes.
    flags = ["-q", "-o", "addopts=", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    pytest.main([request.path, *flags], plugins=[Reporter()])
