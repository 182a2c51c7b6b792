"""Finds each event of one run in another run's trace, holding only a window of that trace in memory."""

import collections
from collections.abc import Iterator

from harness.worker.trace_file import Event, Key

_WINDOW = 2000
"""How many events one run may have in a row that the other lacks."""


class Counterparts:
    def __init__(self, events: Iterator[Event]) -> None:
        self._events = enumerate(events)
        self._ahead: collections.OrderedDict[Key, tuple[int, Event]] = collections.OrderedDict()
        self._position = 0

    def of(self, key: Key) -> Event | None:
        """Keys are to be asked for in their own run's order."""
        while self._ahead and next(iter(self._ahead.values()))[0] < self._position - _WINDOW:
            self._ahead.popitem(last=False)
        while key not in self._ahead and len(self._ahead) < 2 * _WINDOW:
            following = next(self._events, None)
            if following is None:
                break
            self._ahead[following[1].key] = following
        if key not in self._ahead:
            return None
        position, event = self._ahead.pop(key)
        self._position = max(self._position, position)
        return event
