"""An installed target."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.common.choices import BUILD_LIMIT
from harness.targets import manifest, native_sources
from harness.targets.extensions import recipe
from harness.targets.extensions.recipe import SOURCES
from harness.targets.native_sources import LISTING

ORIGIN = ".origin.json"
"""In the root of a release from an index: which file it was installed from."""
_NOT_SHIPPED = {"__pycache__", ORIGIN, LISTING, SOURCES}
_CUDA = re.compile(rb"""(?:import|from) triton\b|\bis_cuda\b|\.cuda\b|["']cuda\b""")


def mentions_cuda(files: Iterable[Path]) -> bool:
    return any(_CUDA.search(path.read_bytes()) for path in files if path.is_file())


@dataclass(frozen=True)
class Release:
    package: str
    label: str
    """What the report calls it: `1.10.2`, `git:main`, `installed`. Never a path or a URL."""
    version: str
    root: Path
    """The folder that holds the importable package."""
    module: str
    in_place: bool = False
    """It lives among other packages rather than in the cache, so `root` is not its alone."""
    dependencies: tuple[Path, ...] = ()
    requires: tuple[str, ...] = ()
    requires_python: str = ""
    focus: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    """What a report's reader must know of it, such as that it was yanked."""
    wants_cuda: bool = False
    """Whether it is written for a GPU, and so gets the emulated one where there is none."""
    is_toolchain: bool = False
    """Whether it is torch or Triton itself, under a script. Its own code and names are then not compared."""
    nvcc: str = ""
    """For its CUDA extensions, if it has any."""
    build_limit: float = BUILD_LIMIT

    def matters(self, file: str) -> bool:
        """Whether a file is in, or is a package above, one of the modules that the suite named."""
        module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") + "."
        return not self.focus or any(
            module.startswith(f"{m}.") or f"{m}.".startswith(module) for m in self.focus
        )

    @property
    def title(self) -> str:
        return self.label if self.label == self.package else f"{self.package} {self.label}"

    def mentions_cuda(self) -> bool:
        return mentions_cuda(path for name, path in self.files().items() if name.endswith(".py"))

    def builds_cuda(self) -> bool:
        """Whether it has extensions that are compiled when they are needed."""
        if (self.root / SOURCES).is_dir():
            return True
        files = self.files()
        return native_sources.loads_extensions(files) and any(
            name.endswith(".cu") or (name.endswith(".py") and b"__global__" in path.read_bytes())
            for name, path in files.items()
        )

    def native_files(self) -> dict[str, Path]:
        """The C++ whose lines can be counted, and whose hunks can be undone."""
        return native_sources.compiled_on_demand(self.root, self.files())

    def recipes(self) -> list[recipe.Recipe]:
        """Of the extensions that are built on demand."""
        found = (recipe.read(path) for name, path in self.files().items() if name.endswith(".so"))
        return list(filter(None, found))

    def files(self) -> dict[str, Path]:
        """Its own files, by their path under `root`, without those that it wrote there as it ran."""
        top = self.module.split(".")[0]
        found = (
            [*(self.root / top).rglob("*"), self.root / f"{top}.py"]
            if self.in_place
            else self.root.rglob("*")
        )
        files = {
            path.relative_to(self.root).as_posix(): path
            for path in sorted(found)
            if path.is_file() and _NOT_SHIPPED.isdisjoint(path.relative_to(self.root).parts)
        }
        return {name: files[name] for name in manifest.was_installed(self.root, files)}
