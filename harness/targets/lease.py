"""Hands cache entries to a run: made, verified, and safe from `harness cache --prune` while they are used.

Runs learn of each other through shared locks on two bytes of a file beside the entry. Such a lock ends with
its process.
"""

import contextlib
import errno
import fcntl
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from harness.common.errors import HarnessError, require_room
from harness.targets import cache, manifest, repair

_WANTED = 0
"""The byte that is locked before an entry is looked for. It keeps pruning away."""
_IN_USE = 1
"""The byte that is locked once an entry is verified. From then on, the package may write to it."""
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_NOTING_SECONDS = 2.0

_runs: list[set[Path]] = []
"""The entries of the run that is under way in this process, if there is one."""


@contextlib.contextmanager
def run() -> Iterator[None]:
    """Within this block an entry is verified once. What its package has written by the end is no damage."""
    entries: set[Path] = set()
    _runs.append(entries)
    try:
        yield
    finally:
        _runs.pop()
        for entry in entries:
            # If this fails, the next run takes those writes for damage, and undoes them.
            with contextlib.suppress(OSError), cache.lock(entry, _NOTING_SECONDS):
                repair.note_writes(entry)
            _lock(entry, _IN_USE, fcntl.LOCK_UN)


def held(entry: Path, fill: repair.Fill) -> Path:
    """The cache's entry, made or repaired first if need be."""
    if _runs and entry in _runs[-1] and entry.is_dir():
        return entry

    def fill_and_list(draft: Path) -> None:
        fill(draft)
        manifest.save(entry, manifest.describe(draft))

    _lock(entry, _WANTED, fcntl.LOCK_SH)  # Waits for a removal that is under way.
    try:
        cache.entry(entry, fill_and_list)
        _verify(entry, fill)
    except OSError as error:
        require_room(str(error))
        if not os.access(entry.parent, os.W_OK):
            raise HarnessError(
                f"Cannot write to the cache, {cache.cache_root()}: {error.strerror}. Set HARNESS_CACHE to "
                "another folder."
            ) from None
        raise
    if _runs:
        _runs[-1].add(entry)
    return entry


def _verify(entry: Path, fill: repair.Fill) -> None:
    try:
        with cache.lock(entry):
            is_in_use = not _lock(entry, _IN_USE, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                repair.make_whole(entry, fill, is_in_use)
            finally:
                _lock(entry, _IN_USE, fcntl.LOCK_UN)
            _lock(entry, _IN_USE, fcntl.LOCK_SH)
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
        repair.require_whole(entry, fill)


def _open(entry: Path) -> int:
    entry.parent.mkdir(parents=True, exist_ok=True)
    return os.open(f"{str(entry).removesuffix('.draft')}.lease", os.O_RDWR | os.O_CREAT, 0o666)


_kept_open = functools.cache(_open)  # Closing a file ends all of the process's locks on it.


def _lock(entry: Path, byte: int, operation: int) -> bool:
    """False only if another process's lock is in the way."""
    with contextlib.suppress(OSError):  # A read-only cache.
        return _granted(_kept_open(entry), operation, byte, 1)
    return True


def _granted(descriptor: int, operation: int, start: int = 0, length: int = 0) -> bool:
    try:
        fcntl.lockf(descriptor, operation, length, start)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)  # Else the file system has no locks.
    return True


@contextlib.contextmanager
def vacant(entry: Path) -> Iterator[bool]:
    """Whether no other process has a lease. If so, none gets one until the block ends."""
    descriptor = _open(entry)
    try:
        yield _granted(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)
