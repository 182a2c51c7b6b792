"""`torch.cuda`'s streams and events, on torch's generic ones, which the device guard serves."""

import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from harness.device.backend import graphs
from harness.device.backend.library import CARD


class Event(torch.Event):
    on_timing: ClassVar[Callable[[], None]]
    _is_timed: bool
    _recorded_at: float | None = None

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, *_: Any, **__: Any) -> "Event":
        made = super().__new__(cls, CARD, enable_timing=enable_timing, blocking=blocking)
        made._is_timed = enable_timing
        return made

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream or current_stream())
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        Event.on_timing()
        return 1e3 * (end_event._recorded_at - self._recorded_at)

    def wait(self, stream: torch.Stream | None = None) -> None:
        super().wait(stream or current_stream())

    @property
    def cuda_event(self) -> int:
        return self.event_id


class Stream(torch.Stream):
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        made = super().__new__(cls, **identity) if identity else super().__new__(cls, CARD)
        made.priority = priority
        return made

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: torch.Event | None = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def is_capturing(self) -> bool:
        return graphs.is_capturing(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


def numbered(number: int) -> Stream:
    return Stream(stream_id=number, device_index=0, device_type=torch._C._autograd.DeviceType.CUDA.value)


def current_stream(device: Any = None) -> Stream:
    return numbered(graphs.current_stream())


def set_stream(stream_id: int, **_: int) -> None:
    torch._C._accelerator_setStream(numbered(stream_id))
