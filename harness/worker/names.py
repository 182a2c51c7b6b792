"""What a worker reports of a name in one of the release's modules."""

from enum import StrEnum

from msgspec import Struct


class SymbolKind(StrEnum):
    FUNCTION = "function"
    KERNEL = "kernel"
    CLASS = "class"
    MODULE = "module"
    CONSTANT = "constant"  # Known not to be callable.
    VALUE = "value"  # Anything else.


class Parameter(Struct, frozen=True):
    name: str
    kind: int
    """As in `inspect.Parameter`."""
    default: str | None = None
    annotation: str = ""


class ObservedName(Struct):
    kind: SymbolKind
    parameters: list[Parameter] | None = None
    """As a caller gives them, so without `self`."""
    is_own: bool | None = None
    """Whether the release defines it, if it says so itself."""
    is_lazy: bool = False
    """Whether the module makes it on demand."""
    module: str = ""
    qualified: str = ""
    failure: str = ""
    """Why making it failed."""
