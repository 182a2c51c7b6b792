"""Notices an index that is configured for uv. Releases come through pip, which does not read that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import site_config_path

from harness.common.errors import HarnessError
from harness.common.files import read_toml

_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_KEYS = {"index", "index-url", "extra-index-url", "find-links"}


def unread_index() -> str:
    """What to tell the user; empty if uv has no index of its own, or pip has been given one too."""
    place = next(_places(), "")
    if not place or os.environ.get("PIP_INDEX_URL") or os.environ.get("PIP_EXTRA_INDEX_URL"):
        return ""
    return (
        f"The index that {place} gives to uv is not read: releases come through pip. To use it, set "
        "PIP_INDEX_URL or PIP_EXTRA_INDEX_URL to it."
    )


def _places() -> Iterator[str]:
    yield from (name for name in _VARIABLES if os.environ.get(name))
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "uv")
    folders = [Path.cwd(), *Path.cwd().parents]
    files = [folder / name for folder in folders for name in ("uv.toml", "pyproject.toml")]
    files += [folder / "uv.toml" for folder in (user, site_config_path("uv"), Path("/etc/uv"))]
    files.append(Path(os.environ.get("UV_CONFIG_FILE", "")))
    for file in filter(os.path.isfile, files):
        with suppress(HarnessError, AttributeError, TypeError):  # uv will say what is wrong with it.
            settings = read_toml(file)
            if file.name == "pyproject.toml":
                settings = settings.get("tool", {}).get("uv", {})
            if _KEYS & {*settings, *settings.get("pip", ())}:
                yield file.name
