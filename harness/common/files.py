"""Reads the files that people hand in, and writes ours so that an interruption loses nothing."""

import contextlib
import errno
import functools
import json
import math
import os
import re
import tomllib
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.common.errors import HarnessError, UsageError

MAX_BYTES = 256 * 2**20
MAX_TOML_BYTES = 2**20
MAX_DEPTH = 100
_DRAFT = ".harness-draft"
# tomllib takes time and memory that grow with the square of a dotted key's length.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.)""" + f"{{{MAX_DEPTH}}}",
    re.MULTILINE,
)


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            raw = file.read((size or limit) + 1) if size <= limit else b""  # A pipe has no size.
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if max(size, len(raw)) > limit:
        raise UsageError(f"{path} is over the limit of {limit / 2**20:.0f} MB. Is it the right file?")
    return raw


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, or UTF-16 as PowerShell redirects it, with or without a byte order mark."""
    raw = read_bytes(path, limit)
    try:
        # JSON's rule suits any text that starts with ASCII. PowerShell can add a second mark.
        return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 text (byte {error.start}), or was cut short. Save it as UTF-8."
        ) from None


def read_json(path: Path, finite: bool = False) -> Any:
    """With `finite`, refuses what Python's parser lets in: NaN, infinity, and numbers past any float."""
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Produce it again.")

    def number(kind: type, digits: str) -> Any:
        if finite and not math.isfinite(float(digits)):
            raise UsageError(f"{path} is damaged: it holds the number {digits[:20]}. Produce it again.")
        return kind(digits)

    whole = functools.partial(number, int)
    real = functools.partial(number, float)
    try:
        return _shallow(json.loads(text, parse_int=whole, parse_float=real, parse_constant=real), path)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON, or was cut short ({error}). Produce it again.") from None
    except RecursionError:
        raise _too_deep(path) from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_BYTES)
    if _LONG_KEY.search(text):
        raise _too_deep(path)
    try:
        return _shallow(tomllib.loads(text), path)
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise _too_deep(path) from None


def _shallow(document: Any, path: Path) -> Any:
    """What a parser can still nest, the code that walks it afterwards cannot."""
    level = [[document]]
    for _ in range(MAX_DEPTH + 1):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inside if type(item) in (dict, list)]
        if not level:
            return document
    raise _too_deep(path)


def _too_deep(path: Path) -> UsageError:
    return UsageError(f"{path} is nested past the limit of {MAX_DEPTH} levels. Is it the right file?")


def write_text(path: Path, text: str) -> None:
    """The file is the old one or the new one, never a part of either."""
    write_all(path.parent, {path: text})


def write_all(folder: Path, texts: Mapping[Path, str | bytes]) -> None:
    """No file is replaced before all are drafted in `folder`. Then they are replaced in this order."""
    drafts = {path: folder / f".{uuid.uuid4().hex}{_DRAFT}" for path in texts}
    try:
        for path, draft in drafts.items():
            with _writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                content = texts[path]
                with draft.open("wb") as file:
                    file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            with _writing(path):
                os.replace(draft, path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Other runs wait their turn, and the drafts of one that was killed are cleared away."""
    with _writing(folder), contextlib.ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(ImportError, OSError):  # Windows and NFS cannot lock a folder.
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for stale in folder.glob(f".*{_DRAFT}"):
                stale.unlink()
        yield


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"Cannot write {path}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise HarnessError(f"{problem} Free some room, or choose another place with --out.") from None
        raise UsageError(f"{problem} Choose another place with --out.") from None
