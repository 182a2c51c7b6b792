"""How a process builds extensions."""

import msgspec


class Settings(msgspec.Struct, frozen=True):
    is_emulated: bool
    limit: float
    """In seconds, for one extension."""
    nvcc: str = ""
    """If empty, one is looked for, or fetched."""
    offline: bool = False
    notes: str = ""
    """A folder that lasts as long as the run. Without one, progress goes to standard error."""
