"""Compiles the kernels that a call would launch for a GPU that is not there, and runs none of them."""

import re
import subprocess
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from harness.choices import SHARED_MEMORY
from harness.worker.interpreter import host
from harness.worker.messages import KernelBuild

KERNELS: dict[str, KernelBuild] = {}
"""By name: its resources, or why it cannot be built."""


def install(architecture: int) -> None:
    class Absent:
        def get_current_device(self) -> int:
            return 0

        def get_current_stream(self, _: int) -> int:
            return 0

        def get_current_target(self) -> Any:
            return GPUTarget("cuda", architecture, 32)

    def build(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        found = KERNELS.setdefault(kernel.fn.__name__, KernelBuild())
        try:
            used = _resources(stock(kernel, *args, grid=grid, warmup=True, **kwargs))
        except Exception as error:
            found.error = f"does not compile: {_reason(error)[:200]}"
            return
        if used["shared_memory"] > 1024 * SHARED_MEMORY[architecture]:
            # An autotuner passes over such a configuration, so only a kernel that has no other is at fault.
            found.unfit = f"does not fit: it needs {used['shared_memory']} bytes of shared memory"
            raise triton.runtime.errors.OutOfResources(
                used["shared_memory"], SHARED_MEMORY[architecture], "shared memory"
            )
        found.unfit = ""
        found.resources |= {name: max(value, found.resources.get(name, 0)) for name, value in used.items()}

    host.install()
    triton.runtime.driver.set_active(Absent())
    stock, JITFunction.run = JITFunction.run, build


def _reason(error: BaseException) -> str:
    """The compiler wraps it in a listing for each function on the way, and ends some of these on a caret."""
    while error.__cause__:
        error = error.__cause__
    said = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return said[-1] if said else repr(error)


def _resources(compiled: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = dict(
            re.findall(
                r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout
            )
        )
    return {
        "registers": int(usage["REG"]),
        "spills": int(usage["STACK"]),
        "shared_memory": compiled.metadata.shared,
    }
