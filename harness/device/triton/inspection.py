"""What a launched kernel holds, be it the CPU device's or one that Triton compiled for a GPU."""

import os
import re
from typing import Any

from harness.device.faults import Line
from harness.device.triton.ir import path_from
from harness.device.triton.kernel import Kernel
from harness.device.triton.kernel_source import KernelSource

_LOCATION = re.compile(r'loc\("((?:[^"\\]|\\.)*)":(\d+):\d+')
_ROUNDING = re.compile(r"(?:arith\.truncf|tt\.fp_to_fp) [^\n]* (?:to|->) (?:tensor<[\dx]*)?(\w+)")
_HALVES = {"f16": "float16", "bf16": "bfloat16"}


def source_lines(kernel: Any) -> set[Line]:
    """Those that this specialisation was made of."""
    if isinstance(kernel, Kernel):
        return kernel.source_lines
    # A kernel from Triton's cache has the paths of the copy of its source that was compiled first.
    own = {
        os.path.basename(file): file
        for file in (each.fn.__code__.co_filename for each in named_functions(kernel))
    }
    found = {(path_from(file), int(number)) for file, number in _LOCATION.findall(kernel.asm["ttir"])}
    return {
        Line(file if file in own.values() else own.get(os.path.basename(file), file), number)
        for file, number in found
    }


def named_functions(kernel: Any) -> list[Any]:
    """The kernel's own function, and the jitted ones that it names."""
    sources = KernelSource()
    sources.add(kernel.src.fn)
    return sources.functions


def uses_tf32(kernel: Any) -> bool:
    if isinstance(kernel, Kernel):
        return kernel.uses_tf32
    return bool(re.search(r"inputPrecision = tf32\b[^\n]* : tensor<[\dx]*f32>", kernel.asm["ttir"]))


def rounds_to(kernel: Any) -> set[str]:
    """The 16-bit dtypes that it converts wider values to, by torch's names."""
    elements = kernel.rounds_to if isinstance(kernel, Kernel) else _ROUNDING.findall(kernel.asm["ttir"])
    return {_HALVES[element] for element in elements if element in _HALVES}
