"""The one hook through which the harness watches Python code run.

Several parts want to see the same calls: the list of functions that ran, line coverage, the log of
comparisons, the recorder. Python allows one trace function for each thread, so each part is an observer, and
the trace function asks them all. `sys.setprofile` stays free for the user's own profiler.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Follower = Callable[[FrameType, str, Any], Any]
"""Gets the further events of one frame, as a local trace function does: "line", "return" and so on.

It returns itself.
"""
Observer = Callable[[FrameType], Follower | None]
"""Is shown each frame as it is entered, and returns a follower if it wants to see more of that frame."""


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Adds an observer for this thread. Those that are already there go on, and see each frame first.

    So only the innermost may write to `f_locals`: before Python 3.13, the next read would undo the write.
    """
    earlier = sys.gettrace()
    observers = (*_observers(), observer)

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Follower | None:
        found = None
        for each in observers:
            if follower := each(frame):
                found = _both(found, follower) if found else follower
        return found

    vars(on_call)["observers"] = observers
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that no observer needs to see, and that tracing would slow down."""
    earlier = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(earlier)


def is_observing(observer: Observer) -> bool:
    """False once the watched code has set a trace function of its own, as a debugger does."""
    return observer in _observers()


def _observers() -> tuple[Observer, ...]:
    return getattr(sys.gettrace(), "observers", ())


def _both(first: Follower, second: Follower) -> Follower:
    def follow(frame: FrameType, event: str, argument: Any) -> Follower:
        first(frame, event, argument)
        second(frame, event, argument)
        return follow

    return follow
