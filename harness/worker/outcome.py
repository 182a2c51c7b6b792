"""What happened when a release was given a case."""

from dataclasses import dataclass, field
from typing import Any, Literal

from harness.cases.case import decode, encode
from harness.cases.tensors import Tensors
from harness.suite.op import Args

State = Literal[
    "returned",
    "refused",  # The release itself raised an error about its input.
    "raised",  # Any other exception.
    "crashed",
    "hung",
    "unsupported",  # The binding says that the release lacks this.
    "gap",  # This machine cannot run it.
    "skipped",  # A backward pass whose forward pass did not return, or that has nothing to do.
]

READS_OUTSIDE = "reads out of bounds"
WRITES_OUTSIDE = "writes out of bounds"
READS_UNINITIALISED = "reads uninitialised memory"
OVERWRITES = "overwrites its input"
CHANGES_SETTINGS = "changes torch's global settings"


class Gap(Exception):
    """This machine cannot run the call, whatever the release does."""


@dataclass
class Pass:
    """The forward or the backward half of an outcome."""

    state: State = "skipped"
    message: str = ""
    tensors: Tensors = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """Each kind of memory fault, with where it was first seen."""
    aliases: list[str] = field(default_factory=list)
    """The inputs whose memory an output shares."""


@dataclass
class Outcome:
    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    ran: list[str] = field(default_factory=list)
    """The release's functions and kernels that ran, as `file::name`."""
    configs: int = 1
    """The most autotune configurations that any launch had to choose from."""
    interpreted: bool = False
    kept_eager: bool = False
    """Whether code that the release gave to `torch.compile` ran without it."""
    defaults: Args = field(default_factory=dict)
    """What the package chose for the options that the case left out."""

    @property
    def died(self) -> bool:
        return any(half.state in ("crashed", "hung") for half in (self.forward, self.backward))

    def of(self, aspect: str) -> Pass:
        return self.forward if aspect == "forward" else self.backward

    def to_message(self) -> dict[str, Any]:
        passes = {"forward": vars(self.forward), "backward": vars(self.backward)}
        return {**vars(self), **passes, "defaults": encode(self.defaults)}

    @staticmethod
    def from_message(message: dict[str, Any]) -> "Outcome":
        passes = {aspect: Pass(**message[aspect]) for aspect in ("forward", "backward")}
        return Outcome(**{**message, **passes, "defaults": decode(message["defaults"])})
