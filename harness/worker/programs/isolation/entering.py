"""Moves this process, and those that it starts, into a mirror of the file system."""

import contextlib
import getpass
import os
import re
import tempfile
from collections.abc import Callable

from harness.device import children
from harness.targets import cache
from harness.worker.programs.isolation import landlock, mirror, redirect

_SYSTEM = ("/dev", "/proc", "/sys")
_CACHE_VARIABLE = re.compile(r".*_CACHE(_DIR|_PATH|_HOME)?|(HF|TORCH|TRITON)_HOME|TORCH_EXTENSIONS_DIR")


def isolate(scratch: str, script: str, on_write: Callable[[], None]) -> str:
    """`scratch` is an empty folder, which gets all that is written. Returns the script's path from now on.

    The folder above it stays open to writes too, for the trace.
    """
    shared = [os.path.dirname(scratch), *_shared_folders()]
    view = mirror.create(os.path.join(scratch, "root"), shared)
    here = os.getcwd()
    copy = view.copy_folder(here)
    folder, name = os.path.split(os.path.realpath(script))
    script_copy = os.path.join(view.copy_folder(folder), name)
    view.for_writing(script_copy)
    os.chdir(copy)
    os.environ["PWD"] = copy
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.join(scratch, "tmp")
    os.mkdir(tempfile.tempdir)
    view.on_write = on_write
    redirect.install(view)
    children.call_with_torch(f"{__name__}:_join", view.root, shared)
    landlock.allow_writes_only_in(shared)
    return script_copy


def _join(root: str, shared: list[str]) -> None:
    redirect.install(mirror.Mirror(root, shared))


def _shared_folders() -> list[str]:
    """Downloads and compiled kernels are the same for every run, and slow to make again."""
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", usual)
    named = [value for name, value in os.environ.items() if _CACHE_VARIABLE.fullmatch(name)]
    at_home = [os.path.expanduser(f"~/{name}") for name in (".cache", ".triton", ".nv")]
    own = map(str, (cache.cache_root(), cache.devices()))  # The second may be a link to another place.
    caches = [folder for folder in (*named, *at_home, *own) if os.path.isabs(folder)]
    for folder in caches:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    # A cache that is set to a folder above the project, such as /tmp, must not open the project to writes.
    here = os.getcwd()
    spellings = {
        spelling for folder in caches for spelling in (os.path.normpath(folder), os.path.realpath(folder))
    }
    return [
        *_SYSTEM,
        *sorted(folder for folder in spellings if not mirror.is_within(here, folder.rstrip("/"))),
    ]
