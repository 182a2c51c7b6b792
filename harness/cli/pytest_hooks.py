"""The pytest plugin behind `pytest --emulate-gpu` and `harness run -m pytest`.

A memory fault or a race fails the test that caused it. What the device cannot execute skips it.
"""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest
import torch  # In a worker of xdist's, this import is what brings the card.

from harness.cli.run import prepare_emulator, say
from harness.common.choices import BUILD_LIMIT
from harness.common.errors import HarnessError
from harness.device.faults import DeviceUnavailable
from harness.report.formatting import printable
from harness.targets import cache
from harness.targets.index import Index

_FAULTS = pytest.StashKey[list[str]]()
"""Of the phase that has just run."""
_ENDING = pytest.StashKey[tuple[contextlib.ExitStack, set[int]]]()
_CANNOT_EXECUTE = ("the CPU device cannot execute", "was not built here")


def start(config: pytest.Config, architecture: str, traces_writes: bool) -> None:
    try:
        prepare_emulator(Index())

        from harness.device import running
        from harness.worker.extensions import hooks
        from harness.worker.extensions.settings import Settings

        if running.current() is None:
            hooks.install(Settings(True, BUILD_LIMIT), None, in_children=True)
            stack = contextlib.ExitStack()
            options = running.RunOptions(architecture, traces_writes)
            config.stash[_ENDING] = (
                stack,
                stack.enter_context(running.emulating(options, cache.devices(), say)),
            )
            config.add_cleanup(stack.close)
    except (HarnessError, DeviceUnavailable) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header() -> str:
    return f"kernel-harness: emulating {torch.cuda.get_device_name()} on the CPU"


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    from harness.device import running

    session = running.current()
    assert session
    with session.taking() as entries:
        try:
            return (yield)
        finally:
            item.stash[_FAULTS] = [each.text for each in entries if each.status == running.FAULT_STATUS]


pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    report = yield
    faults = printable("\n\n".join(item.stash.get(_FAULTS, [])))
    item.stash[_FAULTS] = []
    if faults and report.failed and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("the emulated GPU reports", faults)
    elif faults and hasattr(report, "wasxfail"):
        report.outcome = "skipped"  # It has failed, as it was expected to.
    elif faults:
        failure = pytest.CallInfo.from_call(lambda: pytest.fail(faults, pytrace=False), call.when)
        report.outcome, report.longrepr = "failed", item.repr_failure(failure.excinfo)  # type: ignore[arg-type]
    elif report.failed and call.excinfo and (reason := _why_not_here(call.excinfo.value)):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {printable(reason)}")
    return report


def _why_not_here(error: BaseException | None) -> str:
    """By its words, since it may have passed through C++, a compiler or another process."""
    while error is not None:
        for line in str(error).splitlines():
            if not isinstance(error, AssertionError) and any(words in line for words in _CANNOT_EXECUTE):
                return line.strip()
        error = error.__cause__
    return ""


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None, Any, Any]:
    """A fault outside any test, as at import or in a child process, is printed last and fails the run."""
    from harness.device import running

    result = yield
    if _ENDING in session.config.stash:
        stack, statuses = session.config.stash[_ENDING]
        stack.close()
        if running.FAULT_STATUS in statuses:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
    return result
