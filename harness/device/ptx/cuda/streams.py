"""The functions of CUDA's runtime for streams and events, on those that torch has."""

import ctypes
import itertools

import torch

from harness.device.backend import graphs, streams
from harness.device.ptx.cuda.signatures import Word, put_int, put_word

_NON_BLOCKING = 1
_INVALID_HANDLE = 400


class StreamFunctions:
    def __init__(self) -> None:
        self._events: dict[int, streams.Event] = {}
        self._handles = itertools.count(2**20)

    def _event(self, handle: int) -> streams.Event:
        """One that Python made is not known by its handle. All work is then taken to be done."""
        if handle not in self._events:
            torch.cuda.synchronize()
        return self._events.get(handle) or streams.Event()

    def stream_create(self, found: Word) -> None:
        self.stream_create_with_flags(found, 0)

    def stream_create_with_flags(self, found: Word, flags: int) -> None:
        """A blocking stream takes turns with the default one, so that one stands in for it."""
        put_word(found, streams.Stream().stream_id if flags & _NON_BLOCKING else 0)

    def stream_destroy(self) -> None:
        pass

    def stream_synchronize(self, stream: Word) -> None:
        streams.numbered(stream).synchronize()

    def device_synchronize(self) -> None:
        torch.cuda.synchronize()

    def stream_is_capturing(self, stream: Word, found: Word) -> None:
        put_int(found, graphs.is_capturing(stream))

    def stream_wait_event(self, stream: Word, event: Word) -> None:
        self._event(event).wait(streams.numbered(stream))

    def event_create(self, found: Word) -> None:
        handle = next(self._handles)
        self._events[handle] = streams.Event(enable_timing=True)
        put_word(found, handle)

    def event_record(self, event: Word, stream: Word) -> None:
        self._event(event).record(streams.numbered(stream))

    def event_synchronize(self, event: Word) -> None:
        self._event(event).synchronize()

    def event_destroy(self, event: Word) -> None:
        self._events.pop(event, None)

    def event_elapsed_time(self, found: Word, start: Word, end: Word) -> int | None:
        try:
            ctypes.c_float.from_address(found).value = self._events[start].elapsed_time(self._events[end])
        except (KeyError, ValueError):
            return _INVALID_HANDLE
        return None

    stream_create_with_priority = stream_create_with_flags
    event_create_with_flags = event_create
    event_record_with_flags = event_record
    stream_query = stream_synchronize
    event_query = event_synchronize
