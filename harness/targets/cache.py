"""The cache of installed releases. An entry is either whole or absent, whatever interrupts a run."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

KINDS = ("releases", "dependencies", "outcomes", "tests", "devices", "extensions", "self-tests")


def cache_root() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or user_cache_path("kernel-harness")).resolve()


def devices() -> Path:
    """Where the emulated GPU is compiled."""
    return cache_root() / "devices"


def location(kind: str, name: str, *identity: object) -> Path:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return cache_root() / kind / f"{re.sub(r'[^A-Za-z0-9.+-]+', '_', name)[:80]}-{digest}"


def manifest_path(path: Path) -> Path:
    return Path(f"{path}.manifest")


def lock(path: Path, seconds: float = -1) -> FileLock:
    """Held while the entry at `path` is made, verified, repaired or removed."""
    return FileLock(f"{path}.lock", timeout=seconds)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty folder beside the entry, for the holder of its lock."""
    draft = Path(f"{path}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def entry(path: Path, fill: Callable[[Path], None]) -> Path:
    """The entry at `path`, made first if need be: `fill` works in a draft that is then renamed."""
    if path.is_dir():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock(path):
        if not path.is_dir():
            with drafting(path) as draft:
                fill(draft)
                draft.rename(path)
    return path


def entries() -> Iterator[Path]:
    for kind in KINDS:
        yield from (path for path in sorted((cache_root() / kind).glob("*")) if path.is_dir())


def remove(path: Path) -> None:
    """Renamed first, so that an interrupted removal leaves nothing that looks whole."""
    whole = Path(str(path).removesuffix(".draft"))
    with lock(whole):
        draft = Path(f"{whole}.draft")
        if path != draft:
            shutil.rmtree(draft, ignore_errors=True)
            path.rename(draft)
            manifest_path(whole).unlink(missing_ok=True)
        shutil.rmtree(draft, ignore_errors=True)
