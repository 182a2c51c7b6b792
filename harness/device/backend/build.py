"""Compiles the device against the installed torch."""

import shlex
import shutil
import sys
from pathlib import Path

import torch

from harness.device import compiler
from harness.device.backend import smi

DEVICE = "device.so"
NVML = "libnvidia-ml.so.1"
TOOLS = "bin"
"""What a build's folder holds."""
_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


def built(cache: Path) -> Path:
    """The folder of the build for this torch."""
    sources = sorted(
        path for path in _SOURCES.iterdir() if path.suffix in (".cpp", ".h") or path.stem == "smi"
    )
    toolchain = [torch.__version__, torch.version.git_version, sys.executable]
    return compiler.built(cache, f"torch-{torch.__version__}", toolchain, sources, _compile)


def _compile(folder: Path) -> None:
    (folder / TOOLS).mkdir()
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    # It needs no path to torch's libraries at run time, since torch has loaded them by then.
    with_torch = [abi, "-isystem", str(_TORCH / "include"), f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    if torch.backends.cuda.is_built() and torch.distributed.is_available():
        with_torch.append("-DHAS_CUDA_TIMER")
    compiler.run(
        [str(_SOURCES / "device.cpp"), *with_torch, "-o", str(folder / DEVICE)],
        f"torch {torch.__version__}",
        "If the compiler is not at fault, pin a tested torch: torch==2.13.0.",
    )
    compiler.run([str(_SOURCES / "nvml.cpp"), f"-Wl,-soname,{NVML}", "-o", str(folder / NVML)])
    tool = folder / TOOLS / smi.NAME
    shutil.copy(smi.__file__, tool.with_suffix(".py"))
    tool.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$0.py" "$@"\n')
    tool.chmod(0o755)
