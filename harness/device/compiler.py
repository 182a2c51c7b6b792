"""Compiles the device's C++, once, and keeps it in a cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from harness.device.faults import DeviceUnavailable

_CHECKSUM = "checksum"
_ADVICE = "Install g++ 10 or later (apt install g++, or conda install cxx-compiler), or set CXX to one."


def built(
    cache: Path, name: str, toolchain: Sequence[object], sources: Sequence[Path], fill: Callable[[Path], None]
) -> Path:
    """The folder that `fill` makes of these sources. It is whole or absent, however many runs race."""
    identity = [*toolchain, os.uname().machine, *map(Path.read_bytes, sources)]
    folder = cache / f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    if _is_whole(folder):
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not _is_whole(folder):
                _replace(folder, fill)
    except OSError as error:
        raise DeviceUnavailable(
            f"The emulated GPU could not be saved in {cache}: {error.strerror}. "
            "Set HARNESS_CACHE to another folder."
        ) from None
    return folder


def _replace(folder: Path, fill: Callable[[Path], None]) -> None:
    draft = Path(f"{folder}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    if sys.stderr.isatty():
        print("harness: compiling the emulated GPU. That is kept for later runs.", file=sys.stderr)
    try:
        draft.mkdir()
        fill(draft)
        (draft / _CHECKSUM).write_text(_checksum(draft))
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _checksum(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _CHECKSUM)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_text() == _checksum(folder)
    except OSError:
        return False


def command() -> list[str]:
    """That of the machine's C++ compiler."""
    found = shlex.split(os.environ.get("CXX", "")) or [
        shutil.which("c++") or shutil.which("clang++") or "g++"
    ]
    if not shutil.which(found[0]):
        raise DeviceUnavailable(
            f"Emulating a GPU needs a C++ compiler, and {found[0]} was not found. {_ADVICE}"
        )
    return found


def run(arguments: list[str], against: str = "", other_advice: str = "") -> None:
    """Makes a shared library."""
    compiler = command()
    whole = [*compiler, "-std=c++20", "-O2", "-shared", "-fPIC", *arguments]
    done = subprocess.run(whole, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
        subject = f"against {against} with {compiler[0]}" if against else f"with {compiler[0]}"
        advice = f"{_ADVICE} {other_advice}".strip()
        raise DeviceUnavailable(
            f"The emulated GPU does not compile {subject}: {said.strip()[:300]}\n{advice}"
        )
