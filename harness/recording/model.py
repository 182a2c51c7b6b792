"""What a recording holds. docs/recordings.md describes the file."""

from collections.abc import Collection
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from harness.cases.case import CALL
from harness.suite.op import Args

DottedName = Annotated[str, Meta(pattern=r"\A[^\W\d]\w*(\.[^\W\d]\w*)*\Z", max_length=300)]
Name = Annotated[str, Meta(pattern=r"\A\w+\Z", max_length=200)]
Text = Annotated[str, Meta(max_length=2000)]
Option = bool | str | int | float | None
FloatDtype = Annotated[str, Meta(pattern=r"\A(float16|bfloat16|float32|float64)\Z")]

# These keys cannot be the names of arguments. Nor can `CALL`, which holds a call's `Invocation`.
KIND = "(kind)"
"""In a dictionary that stands for something else: its `Node`."""
DETAILS = "(details)"
"""Beside `KIND`: what the node needs to know, apart from the values inside it."""
CONSTRUCTOR = "(constructor)"
ATTRIBUTES = "(attributes)"


class Node(StrEnum):
    """The values that are neither plain data nor tensors."""

    DTYPE = "dtype"
    """Its name, or nothing if it goes with the call's leading tensor."""
    DEVICE = "device"
    GENERATOR = "generator"
    SLICE = "slice"
    MAPPING = "mapping"
    """A dictionary whose keys are not all names."""
    ENUM = "enum"
    FUNCTION = "function"
    """The package's own, or one of `torch.nn.functional`."""
    ACTIVATION = "activation"
    """One of `torch.nn`'s, by its name and its options."""
    RECORD = "record"
    """A dataclass, a named tuple or a configuration, by its fields."""
    OBJECT = "object"
    """An instance of the package's own class, by its constructor's arguments and its tensors."""
    ALIAS = "alias"
    """A tensor that came earlier in the call, or a view of one."""


class Alias(Struct, omit_defaults=True):
    of: str
    view: tuple[list[int], list[int], int] | None = None
    """Its shape, its strides and its offset from that tensor."""


class Record(Struct, omit_defaults=True):
    path: DottedName | None = None
    """If the class is the package's own."""
    is_tuple: bool = False


class Object(Struct, omit_defaults=True):
    path: DottedName
    positional: list[Name] = []
    evaluating: list[str] = []
    """The modules inside it that are not in training mode. The empty name is itself."""
    defaults: dict[Name, Option] = {}
    buffers: dict[str, FloatDtype] = {}
    """Those that are still as the constructor made them, with the dtypes that they were moved to."""
    on_host: bool = False


class Sizes(StrEnum):
    """How a case's sizes came from the recorded ones, from the surest way to the least sure."""

    RECORDED = "recorded"
    CUT = "cut"
    """Made smaller, in a way that the old release was seen to take."""
    VARIED = "varied"
    GUESSED = "guessed"
    """One tensor is wider than its like, or an option has a value that no call gave it."""
    APART = "apart"
    """Sizes that were equal no longer are. The old release was seen to take either as the larger."""


class Invocation(Struct, omit_defaults=True):
    """How a call is made with its arguments. It travels with them, so that a case is complete in itself."""

    number: int
    path: DottedName
    method: Name | None = None
    """If it is called on the argument `self`."""
    positional: list[Name] = []
    defaults: dict[Name, Option] = {}
    """The options that it leaves out. None stands for a number that is not set."""
    is_optimizer: bool = False
    dtype: FloatDtype = "float32"
    leading: str = ""
    """The first tensor of that dtype."""
    autocast: FloatDtype | None = None
    no_grad: bool = False
    on_host: list[str] = []
    upstream: dict[str, str] = {}
    """The samples of the gradients that the program sent back, by output."""
    sizes: Sizes = Sizes.RECORDED
    overwrites: list[str] = []
    """What the old release was seen to write to."""
    results: list[str] = []
    """Those of them that the caller goes on to read, such as an `out` argument."""
    flaws: list[str] = []
    """What was amiss with the old release on the recorded call itself, and so says nothing of a variant."""

    def is_all_on_host(self, paths: Collection[str]) -> bool:
        """Whether the call takes tensors, at these paths, and none of them is on the card."""
        return bool(paths) and set(paths) <= set(self.on_host)


def invocation_of(args: Args) -> Invocation:
    return msgspec.convert(args[CALL], Invocation)


def with_invocation(args: Args, **changes: Any) -> Args:
    return {**args, CALL: msgspec.to_builtins(msgspec.structs.replace(invocation_of(args), **changes))}


def node(kind: Node, details: Any = None, **inside: Any) -> dict[str, Any]:
    return {KIND: str(kind), DETAILS: msgspec.to_builtins(details), **inside}


class Entry(Struct, tag=True):
    pass


class Call(Entry):
    number: int
    op: DottedName
    args: str
    """As JSON, in the form of a case's arguments."""
    place: Text
    """Where the program makes it, as `train.py:12`."""
    ran: list[Text] = []
    """The package's functions that it ran, as `file::name`."""


class Sample(Entry):
    """A tensor's values, or those of its first corner."""

    digest: Name
    dtype: Name
    shape: list[Annotated[int, Meta(ge=0, lt=2**31)]]
    content: bytes


class Use(Entry):
    """A name of the package that the program needs."""

    path: DottedName
    place: Text
    arguments: tuple[Annotated[int, Meta(ge=0, le=10_000)], tuple[Name, ...]] | None = None
    """If it is called: how many by position, and which by keyword."""
    method: Name | None = None
    call: int | None = None
    """The number of the kept call that needs it."""
    by_package: bool = False
    """Whether the package itself made the call, inside one that could not be recorded."""
    imports: tuple[DottedName, ...] = ()
    """If the program reaches the name as an attribute: all that it imports of the package."""


class Unrecorded(Entry):
    op: Text
    reason: Text
    place: Text
    has_tensors: bool = True


class Program(Struct):
    name: Text
    is_script: bool = True
    """As opposed to the package's own tests."""
    failure: Text = ""
    """Why it did not run to its end."""
    end: int = 0
    """Its calls are numbered from the end of the program before it up to this."""


class Recording(Struct):
    package: Text
    module: DottedName
    programs: list[Program] = []
    calls: list[Call] = []
    samples: list[Sample] = []
    uses: list[Use] = []
    unrecorded: list[Unrecorded] = []

    def calls_of_scripts(self) -> list[Call]:
        found = []
        start = 0
        for program in self.programs:
            if program.is_script:
                found += [call for call in self.calls if start <= call.number < program.end]
            start = program.end
        return found
