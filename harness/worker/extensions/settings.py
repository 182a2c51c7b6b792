"""How a process builds extensions."""

import msgspec

from harness.targets.release import Release


class Settings(msgspec.Struct, frozen=True):
    is_emulated: bool
    limit: float
    """In seconds, for one extension."""
    nvcc: str = ""
    """If empty, one is looked for, or fetched."""
    offline: bool = False
    own_folder: str = ""
    """Under the release's root, if it shares that with other packages."""
    notes: str = ""
    """A folder that lasts as long as the run. Without one, progress goes to standard error."""


def settings_for(release: Release, is_emulated: bool, offline: bool, notes: str = "") -> Settings:
    own_folder = release.module.partition(".")[0] if release.in_place else ""
    return Settings(is_emulated, release.build_limit, release.nvcc, offline, own_folder, notes)
