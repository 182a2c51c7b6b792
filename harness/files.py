"""Reads the files that people hand in, and writes ours so that an interruption loses nothing."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any

from harness.errors import UsageError

MAX_BYTES = 256 * 2**20


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, or UTF-16 as PowerShell redirects it, with or without a byte order mark."""
    try:
        if (size := path.stat().st_size) > limit:
            raise UsageError(f"{path} is {size / 2**20:.0f} MB, and the limit is {limit / 2**20:.0f} MB.")
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return raw.decode(
            "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON, or was cut short ({error}). Produce it again.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested far deeper than any report.") from None


def write_text(path: Path, text: str) -> None:
    """The file is the old one or the new one, never a part of either."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="replace")
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None
