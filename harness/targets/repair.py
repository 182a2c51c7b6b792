"""Verifies a cache entry before a run uses it, and repairs it if it is damaged.

Packages also write beside themselves as they run: bytecode, generated modules, tuning tables. Such a write
cannot be told from damage by looking at it, only by when it happened. So a run notes what was written while
it used the entry, and any other change counts as damage.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.common.errors import HarnessError
from harness.targets import cache, manifest
from harness.targets.manifest import File, Inspection, Manifest

Fill = Callable[[Path], None]
_NO_MANIFEST = "its list of files is missing or incomplete"


class DamagedCache(HarnessError):
    """An entry is damaged, and cannot be repaired."""

    def __init__(self, entry: Path, damage: str, obstacle: str) -> None:
        super().__init__(f"{entry.name} is damaged in the cache ({damage}), and {obstacle}")


def make_whole(entry: Path, fill: Fill, is_in_use: bool) -> None:
    """The caller holds the entry's lock. `is_in_use` is whether another run may be writing to it."""
    expected = manifest.load(entry)
    if expected is None:
        _repair(entry, fill, None, is_in_use, _NO_MANIFEST)
        return
    found = manifest.inspect(entry, expected)
    if damage := _damage(found, is_in_use):
        _repair(entry, fill, expected, is_in_use, damage)
        return
    generated = _remove_strays(entry, found, expected, is_in_use)
    files = found.files | {name: expected.installed[name] for name in found.changed}
    current = Manifest(files, expected.folders, generated)
    if current != expected:  # New stamps spare the next run from reading the files.
        with contextlib.suppress(OSError):  # A full disk only makes that run slower.
            manifest.save(entry, current)


def require_whole(entry: Path, fill: Fill) -> None:
    """For a cache that cannot be written to."""
    expected = manifest.load(entry)
    if expected is None:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                fill(Path(scratch))
            except HarnessError as error:
                raise DamagedCache(entry, _NO_MANIFEST, f"could not be fetched again: {error}") from None
            expected = manifest.describe(Path(scratch))
    found = manifest.inspect(entry, expected)
    strays = _strays(found, expected)
    damage = _damage(found, is_in_use=False) or (f"{strays[0]} was added" if strays else "")
    if damage:
        raise DamagedCache(
            entry, damage, f"{cache.cache_root()} cannot be written to. Set HARNESS_CACHE to another folder."
        )


def note_writes(entry: Path) -> None:
    """Accept what the package wrote during the run that now ends. The caller holds the entry's lock."""
    stored = manifest.load(entry)
    if stored is None:
        return
    found = manifest.inspect(entry, stored)
    if not _damage(found, is_in_use=True):
        current = Manifest(found.files, stored.folders, found.generated)
        if current != stored:
            manifest.save(entry, current)


def _damage(found: Inspection, is_in_use: bool) -> str:
    """The first fault among the installed files. A running package may rewrite its data, but not its code."""
    if found.missing:
        return f"{found.missing[0]} is missing"
    for name in sorted(found.changed):
        is_empty = found.files[name].stamp[0] == 0
        is_metadata = name.startswith(".") or ".dist-info/" in name
        if not is_in_use or manifest.is_module(name) or is_metadata or is_empty:
            return f"{name} was changed"
    return ""


def _unnoted(found: Inspection, expected: Manifest) -> list[str]:
    noted = {name: file.digest for name, file in expected.generated.items()}
    return sorted(name for name, file in found.generated.items() if noted.get(name) != file.digest)


def _strays(found: Inspection, expected: Manifest) -> list[str]:
    """The added modules that no run is known to have written."""
    return [name for name in _unnoted(found, expected) if not manifest.is_bytecode(name)]


def _remove_strays(entry: Path, found: Inspection, expected: Manifest, is_in_use: bool) -> dict[str, File]:
    """Returns the generated files that are still accounted for."""
    strays = _strays(found, expected)
    if is_in_use:  # The other run may have written them, and may still need them.
        _remove(entry, manifest.hiding(strays, expected) if strays else ())
        return expected.generated
    unwanted = set(_unnoted(found, expected))  # With bytecode, which does not import once it is cut short.
    lost = expected.generated.keys() - found.generated.keys()
    if strays or not all(map(manifest.is_bytecode, lost)):
        # All of it, or a package might take a leftover file as a sign that it has generated the rest.
        unwanted |= {*manifest.added(entry, expected), *found.generated}
    _remove(entry, unwanted)
    return {name: file for name, file in found.generated.items() if name not in unwanted}


def _repair(entry: Path, fill: Fill, earlier: Manifest | None, is_in_use: bool, damage: str) -> None:
    try:
        _reinstall(entry, fill, earlier, is_in_use)
    except HarnessError as error:
        raise DamagedCache(entry, damage, f"could not be installed again: {error}") from None


def _reinstall(entry: Path, fill: Fill, earlier: Manifest | None, is_in_use: bool) -> None:
    """Replaces only the files that differ, each at once, so that a run which uses the entry can go on."""
    with cache.drafting(entry) as draft:
        fill(draft)
        fresh = manifest.describe(draft)
        found = manifest.inspect(entry, fresh)
        unwanted = [name for name in found.generated if manifest.is_bytecode(name)]
        if is_in_use:
            unwanted += manifest.hiding(found.generated, fresh)
            unwanted += earlier.installed.keys() - fresh.installed.keys() if earlier else ()
        else:
            unwanted += manifest.added(entry, fresh)
        _remove(entry, unwanted)
        for name in sorted(fresh.folders):
            if (entry / name).is_symlink() or not (entry / name).is_dir():
                (entry / name).unlink(missing_ok=True)
                (entry / name).mkdir()
        for name in [*found.missing, *found.changed]:
            if (entry / name).is_dir():
                _remove(entry, [name])
            (draft / name).replace(entry / name)
    manifest.save(entry, Manifest(fresh.installed | _unchanged(found), fresh.folders))


def _unchanged(found: Inspection) -> dict[str, File]:
    changed = set(found.changed)
    return {name: file for name, file in found.files.items() if name not in changed}


def _remove(entry: Path, names: Iterable[str]) -> None:
    for path in (entry / name for name in sorted(names)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
