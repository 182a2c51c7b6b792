"""What a trace holds, and how its files are written and read. Each process of a run has one file."""

import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

import msgspec
from msgspec import Struct

from harness.common.errors import HarnessError

MAIN = "main"
"""The name of the script's own process."""
THE_END = "the end"
VARIABLES = "variables"
"""The op and the aspect of the event that holds the script's global tensors as it ends."""
_SUFFIX = ".trace"
_LENGTH_BYTES = 4
Key = tuple[str, str, int]


class Digest(Struct, frozen=True, array_like=True):
    """Enough of a tensor to tell how far it is from another one."""

    shape: tuple[int, ...]
    dtype: str
    non_finite: int
    norm: float
    projections: tuple[float, ...]
    """The distance between two tensors' projections estimates that between the tensors."""


class Role(StrEnum):
    CALL = "call"
    """A call into the package, or its backward pass, whose inputs are known."""
    INNER_CALL = "inner call"
    """One that the package makes itself. It is free to change those, so they only say where a difference
    began.
    """
    OBSERVATION = "observation"
    """Values that the script computed in some way: it read or saved them, or an optimizer used them."""


class Event(Struct, omit_defaults=True):
    op: str
    aspect: str
    number: int
    """It tells apart the events of one op and aspect. For a call, it is how many came before."""
    role: Role
    place: str = ""
    step: int = 0
    """How many optimizer steps came before."""
    start: int = 0
    """How many calls had begun before this one, or before its forward pass."""
    inputs: dict[str, Digest] = {}
    outputs: dict[str, Digest] = {}
    side_effects: dict[str, Digest] = {}
    """What else it changed or made. The script may never use these, so they too only locate a difference."""
    aliases: dict[str, str] = {}
    """For each output that shares its memory, what it shares it with."""
    raised: str = ""
    rounding: float = 0.0
    """The relative size of one rounding, at the lowest precision in the call."""
    generators: tuple[int, int] = (0, 0)
    """Checksums of the random number generators, before and after."""

    @property
    def key(self) -> Key:
        return self.op, self.aspect, self.number


def written_name(name: str) -> str:
    """What an argument is called among the results of a call that writes to it."""
    return f"{name} after the call"


class TraceWriter:
    def __init__(self, folder: Path, process: str) -> None:
        """A process that has the name of an earlier one gets a number."""
        for number in range(2**31):
            self.process = f"{process}+{number}" if number else process
            try:
                self._file = (folder / f"{self.process}{_SUFFIX}").open("xb", buffering=0)
                break
            except FileExistsError:
                continue

    def write(self, event: Event) -> None:
        """At once, so that a crash loses nothing."""
        data = msgspec.msgpack.encode(event)
        self._file.write(len(data).to_bytes(_LENGTH_BYTES) + data)


def processes(folder: Path) -> list[str]:
    """The script's own comes last, since it gathers what the others compute."""
    names = [path.name.removesuffix(_SUFFIX) for path in folder.glob(f"*{_SUFFIX}")]
    return sorted(names, key=lambda name: (name == MAIN, name))


def read(folder: Path, process: str) -> Iterator[Event]:
    path = folder / f"{process}{_SUFFIX}"
    if not path.exists():
        return
    decoder = msgspec.msgpack.Decoder(Event)
    with path.open("rb") as file:
        while header := file.read(_LENGTH_BYTES):
            length = int.from_bytes(header)
            if not 0 < length <= os.fstat(file.fileno()).st_size - file.tell():
                return  # The process died while it wrote this one.
            try:
                yield decoder.decode(file.read(length))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise HarnessError(
                    f"The trace {path.name} of a script's run is damaged ({error}). "
                    "Check that the script leaves the temporary folder alone, and run it again."
                ) from None
