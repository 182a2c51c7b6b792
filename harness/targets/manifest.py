"""A list of the files in a cache entry, and how the entry on disk differs from it.

Contents decide whether a file is whole, so a copied or restored cache stays valid. Sizes and times only
save reading a file again. The manifest is stored beside the entry, so it is never part of a release.
"""

import base64
import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from harness.targets import cache

_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pyd")
_BYTECODE = "__pycache__"


class File(msgspec.Struct, array_like=True, frozen=True):
    digest: str
    stamp: tuple[int, int, int] = (0, 0, 0)
    """Its size, modification time and status change time when the digest was taken."""


class Manifest(msgspec.Struct):
    """Names are POSIX paths under the entry."""

    installed: dict[str, File]
    folders: frozenset[str]
    generated: dict[str, File] = {}
    """Modules and bytecode that were written while a run used the entry."""


@dataclass
class Inspection:
    """An entry as it is now, against its manifest."""

    missing: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    files: dict[str, File] = field(default_factory=dict)
    """The installed files that are still there."""
    generated: dict[str, File] = field(default_factory=dict)
    """The files that were not installed, and that Python could import."""


def is_module(name: str) -> bool:
    return name.endswith(_MODULE_SUFFIXES)


def is_bytecode(name: str) -> bool:
    return f"/{_BYTECODE}/" in f"/{name}"


def load(entry: Path) -> Manifest | None:
    """None if there is none, or if it is damaged itself."""
    try:
        return msgspec.convert(json.loads(cache.manifest_path(entry).read_bytes()), Manifest)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None


def save(entry: Path, manifest: Manifest) -> None:
    """The caller holds the entry's lock."""
    path = cache.manifest_path(entry)
    draft = Path(f"{path}.draft")
    try:
        draft.write_bytes(b"")
        now = draft.stat().st_ctime_ns

        def settled(files: dict[str, File]) -> dict[str, File]:
            # A file can change again within one tick of the file system's clock, and keep its stamp.
            return {name: file if file.stamp[2] < now else File(file.digest) for name, file in files.items()}

        stored = Manifest(settled(manifest.installed), manifest.folders, settled(manifest.generated))
        # msgspec's own encoder refuses a file name that is not UTF-8.
        draft.write_text(json.dumps(msgspec.to_builtins(stored)))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def describe(folder: Path) -> Manifest:
    """The manifest of a fresh install."""
    found = dict(_walk(folder))
    files = {name: _read(item, None) for name, item in found.items() if not is_bytecode(name)}
    return Manifest(
        {name: file for name, file in files.items() if file},
        frozenset(name for name, item in found.items() if item.is_dir()),
    )


def inspect(entry: Path, manifest: Manifest) -> Inspection:
    found = Inspection()
    for name, item in _walk(entry):
        expected = manifest.installed.get(name)
        if expected and (file := _read(item, expected)):
            found.files[name] = file
            if file.digest != expected.digest:
                found.changed.append(name)
        elif not expected and is_module(name) and (file := _read(item, manifest.generated.get(name))):
            found.generated[name] = file
    found.missing = sorted(manifest.installed.keys() - found.files.keys())
    return found


def added(entry: Path, manifest: Manifest) -> list[str]:
    """The files and folders that were not installed, but for bytecode."""
    known = manifest.installed.keys() | manifest.folders
    return [name for name, _ in _walk(entry) if name not in known and not is_bytecode(f"{name}/")]


def hiding(names: Iterable[str], manifest: Manifest) -> list[str]:
    """Those of these modules that have an installed module's name, and so may be imported in its place."""

    def module(name: str) -> str:
        path = PurePosixPath(name)
        return str(path.with_name(path.name.partition(".")[0] or path.name)).removesuffix("/__init__")

    installed = {module(name) for name in manifest.installed if is_module(name)}
    return [name for name in names if module(name) in installed]


def was_installed(entry: Path, names: Iterable[str]) -> list[str]:
    """Those of these files that came with the entry. All of them for a folder without a manifest."""
    manifest = load(entry)
    return [name for name in names if manifest is None or name in manifest.installed]


def _walk(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    items: list[os.DirEntry[str]] = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        items = list(listing)
    for item in items:
        name = prefix + item.name
        yield name, item
        if item.is_dir(follow_symlinks=False):
            yield from _walk(item.path, f"{name}/")


def _read(item: os.DirEntry[str], known: File | None) -> File | None:
    """None for anything but a readable file."""
    try:
        if not item.is_file():
            return None
        status = item.stat()
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return known if known and known.stamp == stamp else File(_digest(item.path), stamp)
    except OSError:
        return None


def _digest(path: Path | str) -> str:
    """As a wheel's RECORD writes it."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"
