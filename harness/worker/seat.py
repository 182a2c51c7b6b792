"""Keeps a worker on one core while it is measured, and lets it use any while it sets up."""

import contextlib
import os


class Seat:
    def __init__(self, core: int | None) -> None:
        self._core, self._pinned = core, False
        self._every = set() if core is None else os.sched_getaffinity(0)

    def take(self, pinned: bool) -> None:
        if self._core is None or pinned == self._pinned:
            return
        self._pinned = pinned
        for thread in os.listdir("/proc/self/task"):  # A backward pass on a GPU has a thread of its own.
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), {self._core} if pinned else self._every)
