"""Opens wheels and sdists, which may be cut short, far too large, or aimed outside their folder."""

import contextlib
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from gzip import BadGzipFile
from pathlib import Path

from harness.common.errors import HarnessError, first_line
from harness.targets.trees import MAX_FILES

MAX_UNPACKED_BYTES = 16 * 2**30
# zipfile raises RuntimeError for a password or an unknown compression.
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error, EOFError, RuntimeError, ValueError)


def unpack(archive: Path, folder: Path) -> None:
    with _refusing(archive):
        if archive.suffix.lower() in (".zip", ".whl"):
            with zipfile.ZipFile(archive) as zipped:
                _check((member.filename, member.file_size) for member in zipped.infolist())
                zipped.extractall(folder)
            return
        with tarfile.open(archive) as tarred:
            _check((member.name, member.size) for member in tarred)
            if hasattr(tarfile, "data_filter"):
                tarred.extraction_filter = tarfile.data_filter
            else:
                links = [member.name for member in tarred if not (member.isfile() or member.isdir())]
                if links:
                    raise ValueError(
                        f"{links[0]} is a link, which only Python 3.11.4 and later unpack safely"
                    )
            tarred.extractall(folder)


def check_wheel(wheel: Path) -> None:
    """pip does the unpacking, and some of its versions write a script wherever its name points."""
    with _refusing(wheel), zipfile.ZipFile(wheel) as zipped:
        _check((member.filename, member.file_size) for member in zipped.infolist())
        for name in zipped.namelist():
            if name.endswith(".dist-info/entry_points.txt"):
                scripts = re.findall(r"^[ \t]*([^\n=\[#]+)=", zipped.read(name).decode(), re.MULTILINE)
                _check((script.strip(), 0) for script in scripts)


def _check(members: Iterable[tuple[str, int]]) -> None:
    total = 0
    for count, (name, size) in enumerate(members, 1):
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{name} lies outside its folder")
        total += size
        if count > MAX_FILES or total > MAX_UNPACKED_BYTES:
            raise ValueError(f"the limit is {MAX_FILES} files and {MAX_UNPACKED_BYTES // 2**30} GB")


@contextlib.contextmanager
def _refusing(archive: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGED, KeyError) as error:  # KeyError: a hard link to nothing.
        reason = first_line(str(error)).rstrip(":")
        raise HarnessError(
            f"{archive.name} cannot be unpacked ({reason}). Download or build it again."
        ) from None
