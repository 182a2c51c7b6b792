"""The versions of the libraries under the emulated GPU, and a self-test for any that it was not tested on.

The emulator leans on private parts of these libraries, so a new version can break it. Without this check that
would first show in the middle of the user's program. Nothing here imports them.
"""

import contextlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.common.errors import HarnessError
from harness.targets import cache

_HARNESS = Path(__file__).parents[1]
_SELF_TEST_SECONDS = 300
# The harness need not be installed. Its folder goes last, since it may hold another torch or Triton.
_START = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module('harness.device.self_test', run_name='__main__', alter_sys=True)"
)


@dataclass(frozen=True)
class TestedLibrary:
    name: str
    """As it is imported and installed."""
    oldest: tuple[int, int]
    newest: tuple[int, int]
    """The series that the device's tests pass on, both included."""

    @property
    def requirement(self) -> str:
        major, minor = self.newest
        return f"{self.name}>={_dotted(self.oldest)},<{major}.{minor + 1}"


TRITON = TestedLibrary("triton", (3, 6), (3, 9))
TORCH = TestedLibrary("torch", (2, 11), (2, 14))


@dataclass(frozen=True)
class _Installed:
    library: TestedLibrary
    origin: Path
    """Its `__init__.py`."""
    version: str
    """Empty for a build that is distributed under another name, or has no metadata."""

    @property
    def series(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def is_tested(self) -> bool:
        return self.library.oldest <= self.series <= self.library.newest

    @property
    def nearest_tested(self) -> str:
        is_old = bool(self.series) and self.series < self.library.oldest
        return f"{self.library.name}=={_dotted(self.library.oldest if is_old else self.library.newest)}.*"


def require_working_emulator(dependencies: Sequence[Path] = (), has_card: bool = True) -> None:
    """Raises `HarnessError` if the self-test fails with these folders ahead of this environment.

    Without `has_card` only kernels are emulated, which takes neither torch's internals nor a compiler.
    """
    libraries = (TRITON, TORCH) if has_card else (TRITON,)
    installed = [found for library in libraries if (found := _find(library, dependencies))]
    untested = [each for each in installed if not each.is_tested]
    if not untested or len(installed) < len(libraries):
        return
    files = [*(each.origin for each in installed), *sorted((_HARNESS / "device").rglob("*.py"))]
    label = "-".join(f"{each.library.name}-{each.version}" for each in untested)
    passed = cache.location("self-tests", label, installed, [file.stat().st_mtime_ns for file in files])
    if passed.is_dir():
        return
    # A failure is not kept: it ends the run anyway, and its cause may be gone by the next one.
    failure = _self_test([str(cache.devices())] if has_card else [], dependencies)
    if failure:
        raise HarnessError(_advice(untested, failure))
    with contextlib.suppress(OSError):  # A cache that cannot be written to only makes the next run slower.
        passed.mkdir(parents=True, exist_ok=True)


def _find(library: TestedLibrary, dependencies: Sequence[Path]) -> _Installed | None:
    spec = importlib.machinery.PathFinder.find_spec(library.name, list(map(str, dependencies)))
    spec = spec if spec and spec.origin else importlib.util.find_spec(library.name)
    if not spec or not spec.origin:
        return None
    origin = Path(spec.origin)
    # Only the metadata beside it: another copy may be further down the path.
    beside = importlib.metadata.distributions(name=library.name, path=[str(origin.parents[1])])
    return _Installed(library, origin, next((each.version for each in beside), ""))


def _self_test(arguments: Sequence[str], dependencies: Sequence[Path]) -> str:
    """Why it failed. Empty if it passed."""
    path = os.pathsep.join(filter(None, [*map(str, dependencies), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TRITON_INTERPRET", None)
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _START, str(_HARNESS.parent), *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SELF_TEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {_SELF_TEST_SECONDS} s"
    if done.returncode == 0:
        return ""
    if done.returncode == HarnessError.exit_status:
        raise HarnessError(done.stdout.strip())
    said = [line.strip() for line in done.stderr.splitlines() if line.strip(" ^")]
    return said[-1][:300] if said and done.returncode > 0 else f"it ended with status {done.returncode}"


def _advice(untested: Sequence[_Installed], failure: str) -> str:
    found = " and ".join(
        f"{each.library.name} {each.version or 'of an unknown version'}" for each in untested
    )
    supported = " and ".join(
        f"{each.library.name} {_dotted(each.library.oldest)} to {_dotted(each.library.newest)}"
        for each in untested
    )
    pins = " ".join(f"'{each.nearest_tested}'" for each in untested)
    return (
        f"The emulated GPU fails its self-test on {found}. It supports {supported}.\n"
        f"Pin a supported version, as in: pip install {pins}\n"
        f"The self-test said: {failure}"
    )


def _dotted(series: tuple[int, int]) -> str:
    return f"{series[0]}.{series[1]}"
