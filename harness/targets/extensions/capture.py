"""Runs inside a project's build, and saves a recipe for each extension in place of compiling it.

A project's `setup.py` often asks torch for the card and nvcc for its version, so without a GPU it gets the
emulated one.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.common.errors import HarnessError
from harness.device import cards, children
from harness.targets import cache
from harness.targets.extensions import toolkit
from harness.targets.extensions.recipe import Recipe
from harness.targets.index import Index

_STAND_IN = '#!/bin/sh\necho "Cuda compilation tools, release 13.0, V13.0.88"\n'
"""For a machine that can get no nvcc. The package is installed all the same."""


def environment(tree: Path, scratch: Path, index: Index) -> dict[str, str]:
    """What the project's build needs in order to be captured."""
    try:
        found = toolkit.obtain(index)
        home, version = found.home, found.version
    except HarnessError:
        home, version = scratch / "cuda", (13, 0)
        (home / "bin").mkdir(parents=True)
        (home / "bin/nvcc").write_text(_STAND_IN)
        (home / "bin/nvcc").chmod(0o755)
    # By a widespread convention, such a variable keeps setup.py from downloading a binary instead.
    switches = re.findall(r"""["'](\w+_FORCE_BUILD)["']""", (tree / "setup.py").read_text(errors="replace"))
    hook = children.environment_with_torch(f"{__name__}:install", str(home), f"{version[0]}.{version[1]}")
    return {**dict.fromkeys(switches, "TRUE"), "CUDA_HOME": str(home), **hook}


def install(home: str, version: str) -> None:
    import torch

    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        from harness.device import installing
        from harness.device.ptx.launch import CudaMonitor

        installing.install(cards.CARDS[cards.DEFAULT], CudaMonitor(), cache.devices())
        torch.version.cuda = version

    from torch.utils import cpp_extension

    cpp_extension.CUDA_HOME = home
    cpp_extension._check_cuda_version = lambda *_, **__: None
    stock = cpp_extension.BuildExtension.build_extension

    def build_extension(command: Any, extension: Any) -> None:
        has_cuda = any(
            "cudart" in each.libraries or _has_kernels(each.sources) for each in command.extensions
        )
        # Device code that is linked across files is built by torch, where it can run.
        if not has_cuda or (has_gpu and "nvcc_dlink" in extension.extra_compile_args):
            stock(command, extension)
            return
        path = Path(command.get_ext_fullpath(extension.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        _recipe(command, extension, [home, os.path.dirname(torch.__file__)]).save(path)

    cpp_extension.BuildExtension.build_extension = build_extension


def _has_kernels(sources: Iterable[Any]) -> bool:
    return any(str(each).endswith(".cu") for each in sources)


def _recipe(command: Any, extension: Any, provided: list[str]) -> Recipe:
    """`provided` are the folders whose headers and libraries a build finds for itself."""

    def relative(texts: Iterable[Any]) -> tuple[str, ...]:
        """The project is built in a scratch folder, which will be gone."""
        inside = re.escape(os.getcwd())
        return tuple(
            re.sub(rf"{inside}(/|$)", lambda end: "" if end[1] else ".", str(each)) for each in texts
        )

    def own(folders: Iterable[Any]) -> tuple[str, ...]:
        return relative(
            each for each in folders if each and not any(map(Path(each).is_relative_to, provided))
        )

    given = extension.extra_compile_args
    flags = given if isinstance(given, dict) else {"cxx": given, "nvcc": given}
    macros = [
        f"-D{name}" if value is None else f"-D{name}={value}" for name, value in extension.define_macros
    ]
    macros += [f"-U{name}" for name in extension.undef_macros]
    usual = [
        each for each in command.compiler.compiler_so[1:] if each.startswith(("-D", "-O", "-f", "-m", "-I"))
    ]
    linked = [
        *(f"-L{each}" for each in own(extension.library_dirs)),
        *(f"-l{each}" for each in extension.libraries),
    ]
    return Recipe(
        command.get_ext_fullname(extension.name),
        tuple(map(os.path.normpath, relative(extension.sources))),
        own([*extension.include_dirs, *os.environ.get("CPATH", "").split(os.pathsep)]),
        relative([*usual, *macros, *flags["cxx"]]),
        relative([*macros, *flags["nvcc"]]),
        relative([*extension.extra_objects, *linked, *extension.extra_link_args]),
    )
