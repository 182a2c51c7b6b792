"""Keeps a worker on one core while it is measured, and lets it use any while it sets up."""

import contextlib
import os


class CpuAffinity:
    def __init__(self, core: int | None) -> None:
        self._core = core
        self._pinned = False
        self._all_cores = set() if core is None else os.sched_getaffinity(0)

    def pin(self, pinned: bool) -> None:
        if self._core is None or pinned == self._pinned:
            return
        self._pinned = pinned
        cores = {self._core} if pinned else self._all_cores
        for thread in os.listdir("/proc/self/task"):  # A backward pass on a GPU has a thread of its own.
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
