"""What one run of a script is asked to do, and how it says that it ended."""

import hashlib
import math
import os
from enum import StrEnum
from pathlib import Path

import msgspec
import torch
from msgspec import Struct

from harness.changes.marks import Mark
from harness.model.states import Fault
from harness.worker import wire
from harness.worker.trace_file import Key

_ENDING = "ending"


class Noise(Struct, frozen=True):
    """How a run is perturbed."""

    starts: dict[str, int]
    """For each process, the first call to perturb. Until then the two releases gave the same bits."""
    in_torch: bool = False
    """Whether torch's own operators are perturbed too, in every process and from the start."""
    seed: int = 0
    roundings: float = 1.0
    """Negative for the opposite of the same perturbation."""


class Instructions(Struct, frozen=True):
    folder: str
    """Where the trace goes."""
    module: str
    """The package whose calls are traced. Without one, the outermost calls of torch's modules are."""
    steps: int
    seconds: float = math.inf
    """The run stops after that many optimizer steps, or at the first one after that long."""
    until: tuple[str, Key] | None = None
    """A process and an event of it, after which the run stops."""
    noise: Noise | None = None
    keep: tuple[tuple[str, Key], ...] = ()
    """The events whose whole outputs are saved."""
    keep_where_unlike: str = ""
    """Another run's folder. Whole outputs are saved for each op's first event that differs from that run's.
    """
    as_written: bool = False
    """Whether to leave the package unwrapped and `torch.compile` on, and to trace only what the script sees.
    """
    saves_launches: bool = False
    launches_from: str = ""
    """The folder of a run that saved what its kernels wrote. That stands in for a launch that fails."""


class End(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"  # As the instructions ask.
    FAILED = "failed"
    HUNG = "hung"
    GAP = "gap"  # The emulator could not go on.


class BrokenKernel(Struct, frozen=True):
    name: str
    file: str
    line: int
    reason: str


class Ending(Struct, frozen=True):
    end: End
    failure: str = ""
    """As in "it raised KeyError at train.py:4"."""
    place: str = ""
    exception: str = ""
    steps: int = 0
    launches: int = 0
    kernels: int = 0
    """How many compiled kernels those launches took."""
    compiles: bool = False
    """Whether the script gave something to `torch.compile`."""
    depends_on_compiling: bool = False
    """Whether it did so with `fullgraph` or with a backend of its choice, either of which can fail it."""
    broken_kernels: list[BrokenKernel] = []
    faults: dict[Fault, str] = {}
    marks: list[Mark] = []
    step_seconds: float | None = None
    """The median, on a GPU."""
    peak_bytes: int | None = None


def save_ending(folder: Path, ending: Ending) -> None:
    """The first one stands: a process that stops the run makes the others fail."""
    draft = folder / f"{_ENDING}.{os.getpid()}"
    draft.write_bytes(msgspec.msgpack.encode(ending))
    if not (folder / _ENDING).exists():
        draft.replace(folder / _ENDING)


def load_ending(folder: Path) -> Ending | None:
    """None if the script's process died."""
    path = folder / _ENDING
    return msgspec.msgpack.decode(path.read_bytes(), type=Ending) if path.exists() else None


def kept_file(folder: Path, process: str, key: Key) -> Path:
    """Where a run keeps an event's whole tensors."""
    return folder / f"{hashlib.sha256(repr((process, key)).encode()).hexdigest()[:24]}.tensors"


def save_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    path.write_bytes(wire.pack(tensors))


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = (
        wire.unpack(path.read_bytes(), dict[str, torch.Tensor]) if path.exists() else {}
    )
    return tensors
