"""Failures that the command line reports in one message, without a traceback."""

import difflib
from collections.abc import Iterable


class HarnessError(Exception):
    """The question could not be answered."""

    exit_status = 3


class UsageError(HarnessError):
    """A mistake in the command, the configuration or a suite."""

    exit_status = 2


class BrokenRelease(HarnessError):
    """A release was fetched, and does not build or import."""


def suggestion(given: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' where something known is close, else nothing."""
    close = difflib.get_close_matches(given.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
