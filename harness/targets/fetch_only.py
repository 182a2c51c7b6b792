"""A script: `pip download`, stopped before it unpacks an sdist or runs any of its code.

pip has no flag for this. It always asks an sdist for its metadata, which runs setup.py, and only pip
knows the user's indexes, credentials and certificates. So the archive is saved at the moment when pip,
having checked its hash, hands it to the standard library to be opened. pyproject.toml bounds pip's
version for this, and a test checks that no code of the sdist runs.
"""

import os
import runpy
import shutil
import sys
import tarfile
import zipfile
from typing import Any

_SDISTS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")


def _stop_at(owner: object, name: str, position: int) -> None:
    """`position` is that of the argument which is the archive, as a path or as an open file."""
    original = getattr(owner, name)

    def opening(*arguments: Any, **options: Any) -> Any:
        given = arguments[position] if position < len(arguments) else ""
        path = str(given if isinstance(given, str | os.PathLike) else getattr(given, "name", ""))
        if not path.lower().endswith(_SDISTS):
            return original(*arguments, **options)
        shutil.copy(path, sys.argv[sys.argv.index("--dest") + 1])
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    setattr(owner, name, opening)


if __name__ == "__main__":
    _stop_at(tarfile, "open", 0)
    _stop_at(zipfile.ZipFile, "__init__", 1)
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
