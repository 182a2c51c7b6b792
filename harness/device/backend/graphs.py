"""CUDA graphs, and how a kernel is given to a stream.

A graph is the list of what was submitted during its capture, with the addresses and the numbers of that
moment. The device's C++ keeps torch's operators (graph.h), and this module the kernels between them.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from harness.device.backend.library import TouchedRange, has_card, loaded

Work = Callable[[], Iterable[TouchedRange]]
"""Runs a kernel, and returns the memory that it touched."""


class CUDAGraph:
    _capturing: "CUDAGraph | None" = None
    _pools = itertools.count(1)

    def __init__(self, keep_graph: bool = False) -> None:
        self._handle = 0
        self._kernels: list[tuple[int, str, Work, Sequence[int]]] = []
        """Each after the number of operators that come before it."""
        self._is_whole = False
        self._pool = pool_handle()

    def capture_begin(self, pool: Any = None, *_: Any, **__: Any) -> None:
        if self._handle:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        library = loaded()
        self._handle = library.begin_capture(current_stream())
        self._free = weakref.finalize(self, library.free_graph, self._handle)
        self._free.atexit = False
        self._pool = pool or self._pool
        CUDAGraph._capturing = self

    def capture_end(self) -> None:
        if CUDAGraph._capturing is not self:
            raise RuntimeError("CUDA error: the operation cannot be performed in the present state")
        CUDAGraph._capturing = None
        loaded().end_capture()
        self._is_whole = True

    def replay(self) -> None:
        if not self._is_whole:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        library = loaded()
        done = 0
        for operators, name, work, addresses in self._kernels:
            library.replay(self._handle, done, operators)
            submit(current_stream(), name, work, lambda addresses=addresses: addresses)  # type: ignore[misc]
            done = operators
        library.replay(self._handle, done, library.graph_size(self._handle))

    def reset(self) -> None:
        if self._handle:
            self._free()
        self._handle, self._kernels, self._is_whole = 0, [], False

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Every generator already moves on with each replay."""


def pool_handle() -> tuple[int, int]:
    return 0, next(CUDAGraph._pools)


def current_stream() -> int:
    return torch._C._accelerator_getStream(0).stream_id if has_card() else 0


def has_side_streams() -> bool:
    """Until there is one nothing can race, and the exact bytes of a kernel are not worth noting."""
    return has_card() and loaded().has_side_streams()


def is_capturing(stream: int | None = None) -> bool:
    stream = current_stream() if stream is None else stream
    return CUDAGraph._capturing is not None and loaded().is_capturing(stream)


def submit(stream: int, name: str, work: Work, addresses: Callable[[], Sequence[int]]) -> None:
    """`addresses` lead to all the memory that `work` may write. They are asked for only during a capture."""
    if not has_card():
        work()
        return
    library = loaded()
    graph = CUDAGraph._capturing if is_capturing(stream) else None
    reachable = addresses() if graph else ()
    for address in reachable:
        library.save_for_capture(address)
    library.submit(stream, name, work())
    if graph:
        graph._kernels.append((library.graph_size(graph._handle), name, work, reachable))
