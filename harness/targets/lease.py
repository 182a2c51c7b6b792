"""Keeps `harness cache --prune` off the entries that a run is using. A lease ends with its process."""

import contextlib
import errno
import fcntl
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.errors import HarnessError, require_room
from harness.targets import cache


def _open(entry: Path) -> int:
    entry.parent.mkdir(parents=True, exist_ok=True)
    return os.open(f"{str(entry).removesuffix('.draft')}.lease", os.O_RDWR | os.O_CREAT, 0o666)


@functools.cache
def _take(entry: Path) -> None:
    """Comes before the entry is made or looked for, and waits for a removal that is under way."""
    with contextlib.suppress(OSError):  # A read-only cache, or a file system without locks.
        fcntl.lockf(_open(entry), fcntl.LOCK_SH)


def held(entry: Path, fill: Callable[[Path], None]) -> Path:
    """The cache's entry, made first if need be, and safe from pruning while this process lives."""
    _take(entry)
    try:
        return cache.entry(entry, fill)
    except OSError as error:
        require_room(str(error))
        if not os.access(entry.parent, os.W_OK):
            raise HarnessError(
                f"Cannot write to the cache, {cache.cache_root()}: {error.strerror}. Set HARNESS_CACHE to "
                "another folder."
            ) from None
        raise


@contextlib.contextmanager
def vacant(entry: Path) -> Iterator[bool]:
    """Whether no other process has a lease. If so, none gets one until the block ends."""
    descriptor = _open(entry)
    free = True
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            free = error.errno not in (errno.EAGAIN, errno.EACCES)
        yield free
    finally:
        os.close(descriptor)
