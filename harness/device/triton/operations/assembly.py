"""`tl.inline_asm_elementwise`: packs tensors into registers, runs the assembly, and unpacks its results.

With `pack` above 1 the assembly gets that many neighbours along the last axis. On a card the layout decides
which elements they are, so Triton promises nothing, but kernels that mix them count on that order.
"""

import math
from typing import Any

import numpy as np

from harness.device import numbers
from harness.device.faults import CannotExecute
from harness.device.numbers import Array, unsigned
from harness.device.triton import rewrites
from harness.device.triton.ir import Operation, Type
from harness.device.triton.launch import Launch
from harness.device.triton.operations import assembly_steps, assembly_text
from harness.device.triton.operations.assembly_steps import Registers
from harness.device.triton.operations.assembly_text import UnknownAssembly
from harness.device.triton.operations.registry import BuildContext, Function, builds

_REGISTER_BYTES = 4


@builds("tt.elementwise_inline_asm")
def inline_assembly(op: Operation, _: BuildContext) -> Function:
    run = _runner(op, ())
    return lambda *operands: run({}, operands)


@builds(rewrites.ASSEMBLY_WITH_LAUNCH, needs_launch=True)
def inline_assembly_with_launch(op: Operation, _: BuildContext) -> Function:
    run = _runner(op, rewrites.LAUNCH_REGISTERS)
    return lambda launch, programs, *operands: run(_launch_registers(launch, programs), operands)


def _launch_registers(launch: Launch, programs: Array) -> Registers:
    """Programs go to the multiprocessors in turn, which is one of the ways that a card may place them."""
    count = launch.card.multiprocessors
    registers = {"%smid": programs % count, "%nsmid": np.array([count])}
    for axis, (letter, size) in enumerate(zip("xyz", launch.grid, strict=True)):
        registers[f"%ctaid.{letter}"] = programs // math.prod(launch.grid[:axis]) % size
        registers[f"%nctaid.{letter}"] = np.array([size])
    return registers


def _runner(op: Operation, special: tuple[str, ...]) -> Function:
    try:
        return _checked_runner(op, special)
    except UnknownAssembly as error:
        text = " ".join(op.text("asm_string").split()).strip("{}; ")
        shown = text[:60] if len(text) <= 60 else f"{text[:60]}...` with `{error}"
        raise CannotExecute(f"the inline assembly `{shown}`") from None


def _checked_runner(op: Operation, special: tuple[str, ...]) -> Function:
    pack = op.integer("packed_element")
    shape = op.result_types[0].shape
    statements = list(filter(assembly_steps.has_effect, assembly_text.statements(op.text("asm_string"))))
    outputs = _register_names(op.result_types, pack, first=0)
    output_names = [name for names in outputs for name in names]
    inputs = _register_names(op.operand_types, pack, first=len(output_names))
    input_names = [name for names in inputs for name in names]
    constraints = [each.strip() for each in op.text("constraints").split(",") if "~" not in each]
    if len(constraints) != len(output_names) + len(input_names):
        raise UnknownAssembly("constraints that do not match the operands")
    # A number as an input's constraint puts it in that output's register.
    tied = {f"${each}": f"${number}" for number, each in enumerate(constraints) if each.isdigit()}
    # Triton requires a result even of assembly that has none.
    required = output_names if statements else []
    steps = assembly_steps.steps_of(statements, [*input_names, *tied, *special], required)

    def run(by_program: Registers, operands: tuple[Any, ...]) -> Any:
        rank = len(shape) if pack == 1 else 1
        registers = {name: value.reshape(-1, *(1,) * rank) for name, value in by_program.items()}
        for value, kind, names in zip(operands, op.operand_types, inputs, strict=True):
            registers.update(zip(names, _packed(np.asarray(value), kind, pack), strict=True))
        registers.update({output: registers[name] for output, name in tied.items()})
        for step in steps:
            step(registers)
        results = [
            _unpacked([registers.get(name, np.zeros(1, np.uint8)) for name in names], kind, pack)
            for kind, names in zip(op.result_types, outputs, strict=True)
        ]
        return results if len(results) > 1 else results[0]

    return run


def _per_register(kind: Type, pack: int) -> int:
    """Elements narrower than 32 bits share a register."""
    if kind.is_pointer:
        raise UnknownAssembly("a pointer")
    count = min(max(_REGISTER_BYTES // numbers.in_memory(kind.element).itemsize, 1), pack)
    if pack & (pack - 1) or (pack > 1 and kind.element == "i1"):
        raise UnknownAssembly(f"packs of {pack} {kind.element}")
    return count


def _register_names(kinds: list[Type], pack: int, first: int) -> list[list[str]]:
    names = []
    for kind in kinds:
        count = pack // _per_register(kind, pack)
        names.append([f"${number}" for number in range(first, first + count)])
        first += count
    return names


def _packed(values: Array, kind: Type, pack: int) -> list[Array]:
    """With `pack` above 1, each register has an axis for the programs and one for the packs."""
    bits = unsigned(numbers.to_memory(values, numbers.in_memory(kind.element)))
    if pack == 1:
        return [bits]
    flat = np.broadcast_to(bits, (len(bits), *kind.shape)).reshape(len(bits), -1)
    if flat.shape[1] < pack:
        flat = np.pad(flat, ((0, 0), (0, pack - flat.shape[1])))
    packs = np.ascontiguousarray(flat).reshape(len(bits), -1, pack)
    words = packs.view(f"u{bits.itemsize * _per_register(kind, pack)}")
    return [words[..., position] for position in range(words.shape[-1])]


def _unpacked(registers: list[Array], kind: Type, pack: int) -> Array:
    stored = numbers.in_memory(kind.element)
    words = [each.astype(f"u{stored.itemsize * _per_register(kind, pack)}", copy=False) for each in registers]
    if pack == 1:
        bits = words[0] & 1 if kind.element == "i1" else words[0]
        bits = bits.reshape(-1, *(1,) * len(kind.shape)) if bits.ndim == 1 else bits
    else:
        size = math.prod(kind.shape)
        packs = np.stack(np.broadcast_arrays(*words, np.empty((1, max(size // pack, 1))))[:-1], axis=-1)
        elements = np.ascontiguousarray(packs).view(f"u{stored.itemsize}")
        bits = elements.reshape(len(packs), -1)[:, :size].reshape(-1, *kind.shape)
    return numbers.from_memory(bits.view(stored), numbers.in_registers(kind.element))
