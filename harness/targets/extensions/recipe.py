"""How to build an extension, as its project declared it. It is saved in the place of the binary."""

from pathlib import Path

import msgspec

SOURCES = ".sources"
"""In the root of a release that has recipes: the project's C++, as it lay in the project."""
_HEADING = b"kernel-harness builds this extension on demand.\n"


class Recipe(msgspec.Struct, frozen=True):
    """Paths inside the project are relative to its folder."""

    name: str
    sources: tuple[str, ...]
    includes: tuple[str, ...]
    host_flags: tuple[str, ...]
    cuda_flags: tuple[str, ...]
    link_flags: tuple[str, ...]

    def save(self, path: Path) -> None:
        path.write_bytes(_HEADING + msgspec.json.encode(self))


def read(path: Path) -> Recipe | None:
    """None for any other file."""
    with path.open("rb") as file:
        is_recipe = file.read(len(_HEADING)) == _HEADING
        return msgspec.json.decode(file.read(), type=Recipe) if is_recipe else None


def folder_of(path: Path) -> Path:
    """The one that a saved recipe's paths are relative to."""
    return next((each / SOURCES for each in path.parents if (each / SOURCES).is_dir()), path.parent)
