"""The compiler's command for each source of a recipe: the project's flags, torch's, and our own."""

import functools
import hashlib
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.device import compiler
from harness.device.ptx import cuda
from harness.targets.extensions.recipe import Recipe
from harness.targets.extensions.toolkit import Toolkit

TORCH = Path(torch.__file__).parent
RUNTIME = Path(cuda.__file__).parent
_TORCH_S_CUDA_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__", "-D__CUDA_NO_HALF_CONVERSIONS__", "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__", "--expt-relaxed-constexpr",
)  # fmt: skip
_REPLACED = re.compile(
    r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code|-t|--threads|-rdc|--relocatable-device-code)(=.*)?"
)
"""Options of nvcc that take a value, and that are chosen here."""
_OLDEST_ARCHITECTURE = 75


@dataclass(frozen=True)
class Machine:
    """What an extension is built with, and for."""

    toolkit: Toolkit
    capability: int
    is_emulated: bool

    @functools.cached_property
    def host_compiler(self) -> list[str]:
        return compiler.command()

    @functools.cached_property
    def identity(self) -> str:
        """Of all that is outside the project and its flags."""
        banner = subprocess.run([*self.host_compiler, "--version"], capture_output=True, text=True).stdout
        stand_ins = hashlib.sha256(
            b"".join(map(Path.read_bytes, sorted(RUNTIME.glob("include/*"))))
        ).hexdigest()
        return repr((banner, self.toolkit.version, torch.__version__, torch.version.git_version, stand_ins))

    @functools.cached_property
    def system_folders(self) -> list[str]:
        """Their headers are taken not to change, while `identity` does not."""
        python = sysconfig.get_path("include", "posix_prefix")
        return [
            str(TORCH / "include"),
            str(TORCH / "include/torch/csrc/api/include"),
            python,
            *self.toolkit.includes,
        ]

    def compile(self, recipe: Recipe, source: str) -> list[str]:
        """It is run in the project's folder, with the files to write added."""
        is_cuda = source.endswith(".cu")
        own = _split(recipe.cuda_flags if is_cuda else recipe.host_flags)
        common = [f"-I{each}" for each in recipe.includes]
        common += [part for folder in self.system_folders for part in ("-isystem", folder)]
        common.append("-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE")
        if not any(re.match("--?std", each) for each in own) and not source.endswith(".c"):
            common.append(f"-std=c++{_standard()}")
        # The assembly is kept, with a marker at each statement, so that lines can be counted.
        host = ["-fPIC", "-g1", "-fno-lto", "-save-temps=obj"]
        host += ["-gstatement-frontiers"] if "Free Software Foundation" in self.identity else []
        fallbacks = [*(each / "include" for each in self.toolkit.beside_torch), RUNTIME / "include"]
        host += [f"-idirafter{folder}" for folder in fallbacks]
        if not is_cuda:
            language = ["-x", "c"] if source.endswith(".c") else []
            return [*self.host_compiler, *language, "-c", source, *common, *own, *host]
        target = _target(own, self.capability)
        code = (
            f"compute_{target}"
            if self.is_emulated
            else f"[sm_{self.capability}{target.lstrip('0123456789')},compute_{target}]"
        )
        device = [f"-gencode=arch=compute_{target},code={code}", "-lineinfo", "-Xfatbin=-compress=false"]
        if not any(re.match("-ccbin|--compiler-bindir", each) for each in own):
            device += ["-ccbin", self.host_compiler[-1], "-allow-unsupported-compiler"]
        # On the emulator, the host code around a launch is not timed, and compiles sooner unoptimised.
        kept = [
            each for each in _without_targets(own) if not (self.is_emulated and re.fullmatch(r"-O\d", each))
        ]
        passed_on = [f"-Xcompiler={each}" for each in host]
        return [self.toolkit.nvcc, "-c", source, *common, *_TORCH_S_CUDA_FLAGS, *kept, *device, *passed_on]


def _split(flags: Iterable[str]) -> list[str]:
    """Projects write an option and its value as one flag, such as `-Xptxas -v`, for a shell to take apart."""
    return [
        part
        for each in flags
        for part in (shlex.split(each) if re.match(r"-[\w-]+\s|['\"]", each) else [each])
    ]


@functools.cache
def _standard() -> str:
    """The one that this torch builds extensions with."""
    return max(re.findall(r"-std=c\+\+(\d\d)", (TORCH / "utils/cpp_extension.py").read_text("utf-8")))


def _target(flags: list[str], capability: int) -> str:
    """Of those that the project is built for, the one that this card would run."""
    listed = [
        (int(number), suffix)
        for number, suffix in re.findall(r"\b(?:compute|sm)_(\d+)([af]?)\b", " ".join(flags))
    ]
    usable = (
        each
        for each in listed
        if each[0] == capability or (not each[1] and _OLDEST_ARCHITECTURE <= each[0] < capability)
    )
    number, suffix = max(usable, default=(capability, ""))
    return f"{number}{suffix}"


def _without_targets(flags: list[str]) -> Iterator[str]:
    rest = iter(flags)
    for flag in rest:
        if replaced := _REPLACED.fullmatch(flag):
            if not replaced[2]:
                next(rest, None)
        elif flag in ("-Xfatbin", "--compress-mode"):
            next(rest, None)
        elif not flag.startswith(("-Xfatbin", "--compress-mode")):
            yield flag
