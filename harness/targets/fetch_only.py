"""A script: `pip download`, stopped before it runs any of an sdist's code.

pip has no flag for this. It always asks an sdist for its metadata, which runs setup.py, and only pip
knows the user's indexes, credentials and certificates. So the archive is saved at the moment when pip,
having checked its hash and unpacked it, is about to start a process in the unpacked folder.
"""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

_SDISTS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")


def main() -> None:
    destination, scratch = sys.argv[sys.argv.index("--dest") + 1], Path(tempfile.gettempdir()).resolve()
    opened: list[str] = []

    def watch(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and str(details[0]).lower().endswith(_SDISTS):
            if not isinstance(details[2], int) or details[2] & os.O_ACCMODE == os.O_RDONLY:
                opened.append(str(details[0]))
        elif event == "subprocess.Popen" and details[2] and scratch in Path(details[2]).resolve().parents:
            shutil.copy(opened[-1], destination)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    sys.addaudithook(watch)
    runpy.run_module("pip", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
