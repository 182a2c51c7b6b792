"""`breakpoint()` in a Triton kernel: it stops one program in the debugger, with the kernel's variables.

The front end compiles it as a print of every variable in scope, whose prefix carries their names. When the
device comes to that print, it calls Python's own `breakpoint()` from a frame that has the kernel's file, line
and variables.
"""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator

from harness.device.numbers import Array, unsigned
from harness.device.triton.ir import Operation, Type
from harness.device.triton.launch import Launch
from harness.device.triton.values import Pointer

_MARK = re.compile(r" ?breakpoint ([0-9a-f]+)")


@dataclass(frozen=True)
class ShownPointer:
    """What the debugger shows for a pointer."""

    argument: str
    offsets: Any
    """In elements, from the argument's first."""

    def __repr__(self) -> str:
        return f"{self.argument} + {self.offsets!r}"


def install() -> None:
    CodeGenerator.builtin_namespace["breakpoint"] = _compile_breakpoint


@tl.core.builtin
def _compile_breakpoint(program: Any = None, _semantic: Any = None, _generator: Any = None) -> None:
    """`program` is a program's id, or a tuple of up to three. Without it, the first to arrive is stopped."""
    scope = {name: getattr(value, "value", value) for name, value in _generator.lscope.items()}
    tensors = {name: value for name, value in scope.items() if _can_be_printed(value)}
    constants = {name: value for name, value in scope.items() if isinstance(value, int | float | str | None)}
    wanted = None
    if (program := getattr(program, "value", program)) is not None:
        ids = [
            getattr(each, "value", each) for each in (program if hasattr(program, "__len__") else [program])
        ]
        if len(ids) > 3 or not all(isinstance(each, int) for each in ids):
            raise TypeError(
                "`program` takes up to three constant ids. For others, write `if ...: breakpoint()`"
            )
        wanted = [*ids, 0, 0][:3]
    details = json.dumps([_generator.jit_fn.__name__, list(tensors), constants, wanted])
    _semantic.device_print(f"breakpoint {details.encode().hex()}", list(tensors.values()), False)


def _can_be_printed(value: Any) -> bool:
    is_block_pointer = (
        isinstance(value, tl.tensor) and value.type.is_ptr() and value.type.element_ty.is_block()
    )
    return isinstance(value, tl.tensor) and not is_block_pointer and value.type != tl.void


def is_one(prefix: str) -> bool:
    return _MARK.match(prefix) is not None


def stop_at(op: Operation) -> Callable[..., None]:
    function, names, constants, wanted = json.loads(bytes.fromhex(_MARK.findall(op.text("prefix"))[0]))
    site = op.sites[0]
    are_signed = op.integers("isSigned") if names else []

    def stop(launch: Launch, programs: Array, *values: Any) -> None:
        if launch.is_probe:
            return
        chosen = launch.stopped_programs.setdefault(site, int(programs.min()))
        if wanted:
            is_in_grid = all(0 <= index < size for index, size in zip(wanted, launch.grid, strict=True))
            chosen = int(np.ravel_multi_index(wanted[::-1], launch.grid[::-1])) if is_in_grid else -1
        for row in np.flatnonzero(programs == chosen):
            variables = dict(constants)
            for name, value, kind, is_signed in zip(names, values, op.operand_types, are_signed, strict=True):
                variables[name] = _shown(value, kind, bool(is_signed), int(row), len(programs))
            print(f"Stopped in {launch.kernel.name}, {launch.describe(chosen)} of the grid {launch.grid}")
            launch.is_in_debugger = True
            _debug(function, *launch.kernel.sources.line(site), variables)
            launch.is_in_debugger = False

    return stop


def _shown(value: Any, kind: Type, is_signed: bool, row: int, programs: int) -> Any:
    """One program's part, as a numpy array or a number."""
    if isinstance(value, Pointer):
        offsets = _shown(value.offsets, Type("i64", kind.shape), True, row, programs)
        if value.allocation is None:
            return ShownPointer("address 0", offsets)
        tensor = value.allocation.tensor
        return ShownPointer(
            value.allocation.name, offsets - (0 if tensor is None else tensor.storage_offset())
        )
    array = np.asarray(value)
    if kind.element[0] == "i" and kind.element != "i1" and not is_signed:
        array = unsigned(array)
    own = np.broadcast_to(array, (programs, *kind.shape))[row]
    return own.copy() if kind.shape else own.item()


def _debug(function: str, file: str, line: int, variables: dict[str, Any]) -> None:
    # pdb stops at the next line that runs, so the call stands one line earlier.
    tree = ast.increment_lineno(ast.parse("breakpoint()\npass"), line - 2)
    exec(compile(tree, file, "exec").replace(co_name=function), {"np": np}, variables)
