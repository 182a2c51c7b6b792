"""Links an extension's objects: to CUDA on a GPU, and otherwise to the emulated GPU's runtime."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.targets.extensions.commands import RUNTIME, TORCH, Machine
from harness.targets.extensions.recipe import Recipe
from harness.targets.extensions.units import Run, Source

PROBE = Path(__file__).with_name("launch_probe.cpp")
_CUDA_LIBRARY = re.compile(r"-l(cu[a-zA-Z_]+|nv[a-zA-Z]+|nccl|c10_cuda|torch_cuda)")
_CUDA_SYMBOL = re.compile(
    r"_*(cuda|cu[A-Z]|cublas|cusparse|cusolver|curand|cufft|cudnn|nvrtc|nccl)\w*|_ZN\w*(2at4cuda|3c104cuda|CUDAGenerator)\w*"
)
_MOST_ARGUMENTS = 24


def support(machine: Machine) -> list[Source]:
    """Our own sources that go into every extension."""
    paths = sorted(RUNTIME.glob("*.cpp")) if machine.is_emulated else [PROBE]
    recipe = Recipe("", (), (), ("-O1",), (), ())
    return [
        Source(each.parent, each.name, machine.compile(recipe, each.name), machine, counts_lines=False)
        for each in paths
    ]


def link(
    recipe: Recipe,
    folder: Path,
    objects: Sequence[Path],
    ours: Sequence[Path],
    machine: Machine,
    out: Path,
    run: Run,
) -> None:
    """`ours` are the objects of `support`."""
    flags = [part for each in recipe.link_flags for part in shlex.split(each)]
    flags += [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    command = [*machine.host_compiler, "-shared", "-Wl,-S", "-o", str(out), *map(str, objects)]
    if not machine.is_emulated:
        wrapped = [f"-Wl,--wrap={name}" for name in re.findall(r"^WRAP\((\w+)", PROBE.read_text(), re.M)]
        flags = [_located(each, machine) for each in (*flags, "-lcudart", "-lc10_cuda", "-ltorch_cuda")]
        run([*command, *map(str, ours), "-Wl,--no-as-needed", *wrapped, *flags], folder)
        return
    # From an archive its symbols can be hidden, so that those of a CUDA build of torch do not replace them.
    stubs, archive = out.with_name("stubs.cpp"), out.with_name("libemulated.a")
    stubs.write_text(_stubs([*objects, *ours]))
    run([*machine.host_compiler, "-c", "-fPIC", str(stubs), "-o", str(stubs.with_suffix(".o"))], folder)
    run(["ar", "rcs", str(archive), str(stubs.with_suffix(".o")), *map(str, ours)], folder)
    others = [each for each in flags if not _CUDA_LIBRARY.fullmatch(each)]
    run([*command, str(archive), f"-Wl,--exclude-libs,{archive.name}", *others], folder)
    for each in (stubs, stubs.with_suffix(".o"), archive):
        each.unlink()


def _located(flag: str, machine: Machine) -> str:
    """NVIDIA's wheels have each library only under its versioned name, which `-l` does not find."""
    if not _CUDA_LIBRARY.fullmatch(flag):
        return flag
    homes = (*machine.toolkit.beside_torch, machine.toolkit.home)
    found = (
        path
        for home in homes
        for each in ("lib", "lib64", "lib64/stubs")
        for path in (home / each).glob(f"lib{flag[2:]}.so*")
    )
    return str(next(found, flag))


def _stubs(objects: Sequence[Path]) -> str:
    """A function for each of CUDA's that the objects lack, which passes on its name and its arguments."""
    listing = subprocess.run(
        ["nm", "-P", *objects], capture_output=True, text=True, errors="replace", check=True
    ).stdout
    symbols = re.findall(r"^(\S+) ([A-Za-z])\b", listing, re.M)
    missing = {name for name, kind in symbols if kind == "U"} - {
        name for name, kind in symbols if kind != "U"
    }
    names = [f"a{index}" for index in range(_MOST_ARGUMENTS)]
    parameters = ", ".join(f"long {each}" for each in names)
    lines = ['extern "C" long harness_forward(const char*, const long*);']
    for index, symbol in enumerate(sorted(filter(_CUDA_SYMBOL.fullmatch, missing))):
        lines.append(f'long stub_{index}({parameters}) asm("{symbol}");')
        body = f'long all[] = {{{", ".join(names)}}}; return harness_forward("{symbol}", all);'
        lines.append(f"long stub_{index}({parameters}) {{ {body} }}")
    return "\n".join(lines)
