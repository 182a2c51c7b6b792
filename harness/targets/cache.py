"""The cache of installed releases. An entry is either whole or absent, whatever interrupts a run."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

KINDS = ("releases", "dependencies", "outcomes")


def cache_root() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or user_cache_path("kernel-harness")).resolve()


def location(kind: str, name: str, *identity: object) -> Path:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return cache_root() / kind / f"{re.sub(r'[^A-Za-z0-9.+-]+', '_', name)[:80]}-{digest}"


def entry(path: Path, fill: Callable[[Path], None]) -> Path:
    """The entry at `path`, made first if need be: `fill` works in a draft that is then renamed."""
    if path.is_dir():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.is_dir():
            draft = Path(f"{path}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                fill(draft)
                draft.rename(path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return path


def entries() -> Iterator[Path]:
    for kind in KINDS:
        yield from (path for path in sorted((cache_root() / kind).glob("*")) if path.is_dir())


def remove(path: Path) -> None:
    """Renamed first, so that an interrupted removal leaves nothing that looks whole."""
    whole = str(path).removesuffix(".draft")
    with FileLock(f"{whole}.lock"):
        draft = Path(f"{whole}.draft")
        if path != draft:
            shutil.rmtree(draft, ignore_errors=True)
            path.rename(draft)
        shutil.rmtree(draft, ignore_errors=True)
