"""Inline assembly: float32 arithmetic on one element, with predicates and without branches."""

import re
from dataclasses import dataclass

import numpy as np

from harness.device.faults import CannotExecute
from harness.device.ir import Operation
from harness.device.numbers import Array
from harness.device.operations.registry import Context, Function, builds


def _to_tf32(x: Array) -> Array:
    rounded = ((x.view(np.int32) + 0x1000) & -0x2000).view(np.float32)
    return np.where(np.isfinite(x), rounded, x)


_INSTRUCTIONS: dict[str, Function] = {
    "mov.f32": np.asarray,
    "add.f32": np.add,
    "sub.f32": np.subtract,
    "mul.f32": np.multiply,
    "setp.lt.f32": np.less,
    "setp.le.f32": np.less_equal,
    "setp.gt.f32": np.greater,
    "setp.ge.f32": np.greater_equal,
    "selp.f32": lambda first, second, predicate: np.where(predicate, first, second),
    "tanh.approx.f32": np.tanh,
    "ex2.approx.f32": np.exp2,
    "lg2.approx.f32": np.log2,
    "sin.approx.f32": np.sin,
    "cos.approx.f32": np.cos,
    "rcp.approx.f32": np.reciprocal,
    "sqrt.approx.f32": np.sqrt,
    "rsqrt.approx.f32": lambda x: 1 / np.sqrt(x),
    "div.approx.f32": np.divide,
    "div.full.f32": np.divide,
    "cvt.rna.tf32.f32": _to_tf32,
}
_WITHOUT_EFFECT = ("griddepcontrol.wait", "griddepcontrol.launch_dependents")
_STATEMENT = re.compile(r"(?:@(?P<negated>!?)(?P<predicate>\w+) )?(?P<name>[\w.]+) (?P<operands>.+)")
_NUMBER = re.compile(r"-?\d+\.\d*(e[-+]?\d+)?")
_RESULT = "$0"
_UNWRITTEN = np.array(np.nan, np.float32)


@dataclass(frozen=True)
class _Instruction:
    function: Function
    target: str
    sources: list[str]
    predicate: str | None
    negated: bool

    def run(self, registers: dict[str, Array]) -> None:
        result = self.function(*(registers[source] for source in self.sources))
        if self.predicate:
            is_active = registers[self.predicate] != self.negated
            result = np.where(is_active, result, registers.get(self.target, _UNWRITTEN))
        registers[self.target] = result


@builds("tt.elementwise_inline_asm")
def inline_assembly(op: Operation, _: Context) -> Function:
    text = " ".join(re.sub(r"//.*", "", op.text("asm_string")).split()).strip("{}; ")
    if text in _WITHOUT_EFFECT:  # Launches do not overlap here.
        return lambda: np.zeros(1, np.int32)
    inputs = [f"${number}" for number in range(1, 1 + len(op.operand_types))]
    program = _parse(text, inputs)
    types = {kind.element for kind in (*op.operand_types, *op.result_types)}
    if not program or types != {"f32"} or len(op.result_types) != 1 or op.integer("packed_element") != 1:
        raise CannotExecute(f"the inline assembly `{text[:60]}`")
    sources = {source for instruction in program for source in instruction.sources}
    constants = {name: np.array(float(name), np.float32) for name in sources if _NUMBER.fullmatch(name)}

    def run(*operands: Array) -> Array:
        registers = constants | dict(zip(inputs, operands, strict=True))
        for instruction in program:
            instruction.run(registers)
        return registers[_RESULT]

    return run


def _parse(text: str, inputs: list[str]) -> list[_Instruction] | None:
    """None unless every statement is known, and reads only numbers and what has been written."""
    program = []
    written = set(inputs)
    for statement in map(str.strip, text.replace(".ftz", "").split(";")):
        if not statement or statement.startswith(".reg "):
            continue
        parts = _STATEMENT.fullmatch(statement)
        if not parts or parts["name"] not in _INSTRUCTIONS:
            return None
        target, *sources = map(str.strip, parts["operands"].split(","))
        read = filter(None, [*sources, parts["predicate"]])
        if not all(name in written or _NUMBER.fullmatch(name) for name in read):
            return None
        written.add(target)
        function = _INSTRUCTIONS[parts["name"]]
        program.append(_Instruction(function, target, sources, parts["predicate"], bool(parts["negated"])))
    return program if _RESULT in written else None
