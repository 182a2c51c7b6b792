"""Finds nvcc on this machine, or else fetches NVIDIA's wheels of it into the cache."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.common.errors import HarnessError
from harness.targets import cache, lease
from harness.targets.index import Index
from harness.targets.pip import PipFailed, last_words

_OLDEST = (12, 0)
_WHEELS = (
    "nvidia-cuda-nvcc==13.0.88", "nvidia-nvvm==13.0.88", "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85", "nvidia-cuda-runtime==13.0.96", "nvidia-curand==10.4.0.35",
)  # fmt: skip
_USUAL_HOME = "/usr/local/cuda"


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: tuple[int, ...]
    home: Path
    includes: tuple[str, ...]

    @property
    def ptxas(self) -> str:
        return shutil.which("ptxas", path=f"{self.home / 'bin'}:{Path(self.nvcc).parent}") or "ptxas"

    @property
    def beside_torch(self) -> list[Path]:
        """The folders of NVIDIA's libraries that came with torch, each with its `include` and its `lib`."""
        found = importlib.util.find_spec("nvidia")
        roots = (found.submodule_search_locations or ()) if found else ()
        return [each.parent for root in roots for each in sorted(Path(root).glob("*/include"))]


@functools.cache
def at(nvcc: str) -> Toolkit | None:
    """None if it does not run, or is too old."""
    try:
        banner, steps = (
            subprocess.run(
                [nvcc, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
            ).stdout
            for flags in (["--version"], ["--dryrun", "-E", "-x", "cu", os.devnull])
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    version = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", banner)
    if not version or tuple(map(int, version.groups())) < _OLDEST:
        return None
    top = re.search(r"^#\$ TOP=(.+)", steps, re.M)
    lines = " ".join(re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", steps, re.M))
    includes = tuple(os.path.normpath(each) for each in re.findall(r'"(?:-I)?(/[^"]+)"', lines))
    home = Path(os.path.normpath(top[1])) if top else Path(nvcc).parents[1]
    return Toolkit(nvcc, tuple(map(int, version.groups())), home, includes)


def on_this_machine() -> Toolkit | None:
    """Looks where torch would."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return at(f"{named}/bin/nvcc" if named else shutil.which("nvcc") or f"{_USUAL_HOME}/bin/nvcc")


def obtain(index: Index) -> Toolkit:
    return on_this_machine() or _fetched(index)


def _fetched(index: Index) -> Toolkit:
    def fill(draft: Path) -> None:
        try:
            index.install(draft, *_WHEELS)
        except PipFailed as failure:
            reason = " ".join(last_words(str(failure)).split())[:200]
            raise HarnessError(
                f"there is no nvcc here, and NVIDIA's wheels could not be fetched ({reason})"
            ) from None

    folder = lease.held(cache.location("dependencies", "nvcc", _WHEELS, os.uname().machine), fill)
    found = at(str(folder / "nvidia/cu13/bin/nvcc"))
    if found is None:
        raise HarnessError("the nvcc from NVIDIA's wheels does not run here; it needs g++")
    return found
