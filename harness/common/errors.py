"""Failures that the command line reports in one message, without a traceback."""

import difflib
import re
from collections.abc import Iterable

# A password may hold an unescaped slash, and a URL that was taken for a path has lost one of its own.
_USER = re.compile(r"(://|\bhttps?:/(?!/))(?:[^/\s:@]*:(?!\d+/)\S*|[^/\s]+)@")
_QUERY = re.compile(r"(\bhttps?:/[^\s?]*)\?[^\s'\"]+")
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")


def without_credentials(text: str) -> str:
    """Each URL without its user, its password and its query."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text))


def first_line(text: str) -> str:
    """The first line that is not blank, stripped. Many errors open with a line break."""
    return next((line.strip() for line in text.splitlines() if line.strip()), "")


class HarnessError(Exception):
    """The question could not be answered."""

    exit_status = 3

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))  # It ends up in a CI log or in a report.


class UsageError(HarnessError):
    """A mistake in the command, the configuration or a suite."""

    exit_status = 2


class BrokenRelease(HarnessError):
    """A release was fetched, and does not build or import."""


def require_room(failure: str) -> None:
    """Raises if this is what a full disk says, which must not be taken for a release's fault."""
    full = _NO_ROOM.search(failure)
    if full:
        raise HarnessError(
            f"The install ran out of room ({full[0]}). Free some with `harness cache --prune`, or set TMPDIR "
            "and HARNESS_CACHE to folders on another disk."
        ) from None


def suggestion(given: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' where something known is close, else nothing."""
    close = difflib.get_close_matches(given.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
