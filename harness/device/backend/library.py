"""The functions of device.cpp, once it is loaded into this process."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import torch

from harness.device.faults import DeviceUnavailable

CARD = torch.device("cuda", 0)
_SIZE = ctypes.c_size_t
_Report = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)


class FreshMemory(IntEnum):
    """What newly allocated memory holds. A number from 0 to 255 in its place is the byte to fill it with."""

    AS_IT_COMES = -1
    TRACEABLE_NANS = -2
    """In tensors of floats: a NaN that kernels and torch's operators recognise."""
    UNTOUCHED_ZEROS = -3
    """Address space, which costs no memory until it is written to."""


class OperatorEvent(IntEnum):
    """What the device reports of one of torch's operators."""

    READ_UNINITIALISED = 0
    CANNOT_EXECUTE = 1
    STREAM_RACE = 2


class Shape(IntEnum):
    """Which bytes of a range were touched."""

    DENSE = 0
    STRIDED = 1
    """The first, the last, and some between."""
    SOMEWHERE = 2


class TouchedRange(NamedTuple):
    address: int
    size: int
    shape: Shape
    is_write: bool


class DeviceLibrary:
    def __init__(self, path: Path, on_event: Callable[[OperatorEvent, str], None]) -> None:
        try:
            self._c = c = ctypes.PyDLL(str(path))  # No call is long enough to be worth releasing the GIL for.
        except OSError as error:
            raise DeviceUnavailable(
                f"The emulated GPU does not load with torch {torch.__version__}: {error}"
            ) from None
        for function in (c.install, c.begin_capture, c.end_capture, c.replay_graph):
            function.restype = ctypes.c_char_p
        for function in (
            c.may_hold_poison,
            c.find_block,
            c.is_capturing,
            c.has_side_streams,
            c.pause_timeline,
        ):
            function.restype = ctypes.c_bool
        for function in (c.take_breach, c.list_blocks, c.held_bytes, c.peak_bytes, c.graph_size):
            function.restype = _SIZE
        self._on_event = _Report(lambda event, name: on_event(OperatorEvent(event), name.decode()))
        failure = c.install(self._on_event)
        if failure:
            reason = failure.decode().partition("\n")[0]
            raise DeviceUnavailable(f"torch {torch.__version__} does not take the emulated GPU: {reason}")
        self.held_bytes = c.held_bytes
        self.find_block = c.find_block
        self.has_side_streams = c.has_side_streams
        self.pause_timeline = c.pause_timeline
        """While it is paused, this thread's operators are on no stream. Returns the earlier setting."""

    def default_generator(self) -> torch.Generator:
        self._c.hand_out_default_generator()
        return torch.Generator(CARD)

    def set_fresh(self, fresh: int) -> int:
        """Returns the earlier setting."""
        return self._c.set_fresh(fresh)

    @contextlib.contextmanager
    def filling(self, fresh: int) -> Iterator[None]:
        earlier = self.set_fresh(fresh)
        try:
            yield
        finally:
            self.set_fresh(earlier)

    def peak_bytes(self, resets: bool = False) -> int:
        return self._c.peak_bytes(resets)

    def take_breach(self) -> int:
        """The size of a block whose guard bands were written to since this was last asked, or 0."""
        return self._c.take_breach()

    def take_roundings(self) -> set[str]:
        """The 16-bit dtypes that torch has converted to since this was last asked."""
        bits = self._c.take_roundings()
        return {name for bit, name in enumerate(("float16", "bfloat16")) if bits >> bit & 1}

    def may_hold_poison(self, address: int) -> bool:
        return self._c.may_hold_poison(ctypes.c_void_p(address))

    def block_at(self, address: int) -> tuple[int, int] | None:
        """The start and the size of the allocation that holds this address."""
        start, size = _SIZE(), _SIZE()
        pointers = (ctypes.byref(start), ctypes.byref(size), ctypes.byref(ctypes.c_bool()))
        return (start.value, size.value) if self.find_block(_SIZE(address), *pointers) else None

    def blocks(self) -> list[tuple[int, int]]:
        """The start and the size of each allocation that is alive, pinned ones included."""
        room = self._c.list_blocks(None, _SIZE(0))
        found = (_SIZE * (2 * room))()
        count = min(self._c.list_blocks(found, _SIZE(room)), room)
        return list(zip(found[: 2 * count : 2], found[1 : 2 * count : 2], strict=True))

    def resize(self, storage: torch.UntypedStorage, size: int) -> None:
        self._c.resize_storage(ctypes.c_void_p(storage._cdata), _SIZE(size))

    def submit(self, stream: int, name: str, touched: Iterable[TouchedRange]) -> None:
        """Puts a kernel that has run on its stream's timeline."""
        number, text = _SIZE(stream), name.encode()
        self._c.submit(number)
        for address, size, shape, is_write in touched:
            self._c.note_kernel_access(
                _SIZE(address), _SIZE(address + size - 1), shape, is_write, number, text
            )

    def begin_capture(self, stream: int) -> int:
        """Returns the graph's handle."""
        graph = _SIZE()
        _raise_if(self._c.begin_capture(_SIZE(stream), ctypes.byref(graph)))
        return graph.value

    def end_capture(self) -> None:
        _raise_if(self._c.end_capture())

    def is_capturing(self, stream: int) -> bool:
        return self._c.is_capturing(_SIZE(stream))

    def save_for_capture(self, address: int) -> None:
        """The block at this address gets its present content back when the capture ends."""
        self._c.save_for_capture(_SIZE(address))

    def graph_size(self, graph: int) -> int:
        return self._c.graph_size(_SIZE(graph))

    def replay(self, graph: int, start: int, stop: int) -> None:
        _raise_if(self._c.replay_graph(_SIZE(graph), _SIZE(start), _SIZE(stop)))

    def free_graph(self, graph: int) -> None:
        self._c.free_graph(_SIZE(graph))


def _raise_if(failure: bytes | None) -> None:
    if failure:
        raise torch.AcceleratorError(failure.decode())


_loaded: DeviceLibrary | None = None


def use(library: DeviceLibrary) -> None:
    """From now on this process has the card."""
    global _loaded
    _loaded = library


def has_card() -> bool:
    return _loaded is not None


def loaded() -> DeviceLibrary:
    assert _loaded
    return _loaded
