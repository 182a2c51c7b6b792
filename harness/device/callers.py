"""Finds the lines of the user's own Python that led to the device."""

import os
import sys
import traceback

from harness.device.faults import Line

_HARNESS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = {"torch", "triton", "runpy", "contextlib", "functools"}


def callers() -> list[Line]:
    """The innermost comes first."""
    return [
        Line(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
        and not frame.f_code.co_filename.startswith((_HARNESS, "<"))
    ]
