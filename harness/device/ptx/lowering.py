"""Turns a kernel into one list of operations: calls are inlined, and every name becomes a number.

An instruction that cannot be translated becomes a `stop`, so that it matters only if a thread comes to it.
"""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.device.faults import Line
from harness.device.ptx import ordering
from harness.device.ptx.builder import SHARED_SHIFT, Address, Builder, Opcode, Operation, Slot, Space
from harness.device.ptx.instructions import translation_of
from harness.device.ptx.instructions.accesses import emit_load
from harness.device.ptx.instructions.integers import EQUAL
from harness.device.ptx.simplifying import without_copies
from harness.device.ptx.syntax import (
    Function,
    Label,
    Module,
    Registers,
    Scope,
    Statement,
    Unreadable,
    Variable,
    parts_of,
)

MOST_OPERATIONS = 2_000_000
MOST_LOCAL_BYTES = 512 * 1024
"""A card's limit for one thread."""
MOST_PARAMETER_BYTES = 32764
TRAP = "it ran into a trap"
ASSERTION = "an assertion failed"
_MOST_SHARED_VARIABLES = 2000
_MOST_CALL_DEPTH = 12


@dataclass(frozen=True)
class Lowered:
    operations: list[Operation]
    constants: list[tuple[int, ...]]
    """Each has one value, or one for each lane."""
    registers: int
    widths: dict[Slot, int]
    parameters: list[tuple[int, int]]
    """The offset and the size of each."""
    shared: list[Variable]
    """The dynamic shared memory comes before these."""
    local_bytes: int


@dataclass
class _Names:
    outer: "_Names | None"
    values: dict[str, Slot | Address] = field(default_factory=dict)
    declared: dict[str, int] = field(default_factory=dict)
    """The width of each register, or of each family of them. One gets a slot when it is first used."""
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The targets of indexed branches, by their label."""


@dataclass(frozen=True)
class _Call:
    functions: tuple[str, ...]
    lines: tuple[Line, ...]
    return_label: int | None


def lower(module: Module, kernel: Function, address_of: Callable[[Variable], int]) -> Lowered:
    """`address_of` places a global variable."""
    return _Lowering(module, address_of).kernel(kernel)


def _aligned(offset: int, variable: Variable) -> int:
    return -(-offset // variable.alignment) * variable.alignment


class _Lowering:
    def __init__(self, module: Module, address_of: Callable[[Variable], int]) -> None:
        self._module = module
        self._address_of = address_of
        self._names = _Names(None)
        self._builder = Builder(self._look_up)
        self._labels = itertools.count()
        self._shared: dict[Variable, int] = {}
        self._stack = self._deepest = self._statements = 0

    def kernel(self, function: Function) -> Lowered:
        parameters = []
        end = 0
        for variable in function.parameters:
            offset = _aligned(end, variable)
            self._names.values[variable.name] = Address(Space.PARAMETERS, offset)
            parameters.append((offset, variable.size))
            end = offset + variable.size
        self._scope(function.body, _Call((function.name,), (), None))
        b = self._builder
        b.begin("ret", "", ())
        b.emit("exit", [], [])
        if self._deepest > MOST_LOCAL_BYTES or end > MOST_PARAMETER_BYTES:
            raise Unreadable("more local memory or parameters than a card has")
        operations = ordering.for_reconvergence(without_copies(b.operations, b.widths))
        read = {slot for each in operations for slot in each.sources}
        for each in operations:
            if each.name.startswith("atomic") and read.isdisjoint(each.results):
                each.results = ()  # Its thread learns nothing from it, so it orders nothing.
        shared = list(self._shared)
        return Lowered(
            operations, list(b.constants), b.registers, b.widths, parameters, shared, self._deepest
        )

    def _look_up(self, name: str) -> Slot | Address:
        names: _Names | None = self._names
        while names:
            if name in names.values:
                return names.values[name]
            width = names.declared.get(name) or names.declared.get(f"{name.rstrip('0123456789')}<")
            if width:
                slot = names.values[name] = self._builder.new_register()
                self._builder.widths[slot] = width
                return slot
            names = names.outer
        variable = self._module.variable(name)
        if variable is None:
            raise Unreadable(name[:60])
        return self._place(variable)

    def _label(self, name: str) -> tuple[int, _Names]:
        names: _Names | None = self._names
        while names:
            if name in names.labels:
                return names.labels[name], names
            names = names.outer
        raise Unreadable(name[:60])

    def _place(self, variable: Variable) -> Address:
        if variable.space == "shared":
            number = 0 if variable.is_extern else self._shared.setdefault(variable, len(self._shared) + 1)
            if number > _MOST_SHARED_VARIABLES or variable.size >= 2 ** (SHARED_SHIFT - 1):
                raise Unreadable("more shared memory than a card has")
            return Address(Space.SHARED, (number + 1) << SHARED_SHIFT)
        if variable.space in ("global", "const"):
            return Address(Space.GLOBAL, self._address_of(variable))
        # No variable is at 0, which would be a null pointer.
        offset = _aligned(self._stack or 1, variable)
        self._stack = offset + variable.size
        self._deepest = max(self._deepest, self._stack)
        return Address(Space.LOCAL, offset)

    def _scope(self, scope: Scope, call: _Call) -> None:
        stack = self._stack
        names = self._names = _Names(self._names)
        for item, following in itertools.zip_longest(scope, scope[1:]):
            if isinstance(item, Label):
                number = names.labels[item.name] = next(self._labels)
                if isinstance(following, Statement) and following.opcode == ".branchtargets":
                    names.tables[number] = following.operands
        for item in scope:
            if isinstance(item, Statement):
                self._statement(item, call)
            elif isinstance(item, Label):
                self._builder.emit(ordering.LABEL, [], [], immediate=names.labels[item.name])
            elif isinstance(item, Registers):
                names.declared.update({re.sub(r"\s*<.*", "<", name): item.bits for name in item.names})
            elif isinstance(item, Variable):
                names.values[item.name] = self._place(item)
            else:
                self._scope(item, call)
        assert names.outer
        self._names = names.outer
        self._stack = stack

    def _statement(self, statement: Statement, call: _Call) -> None:
        b = self._builder
        self._statements += 1
        if max(len(b.operations), self._statements) > MOST_OPERATIONS:
            raise Unreadable(f"more than {MOST_OPERATIONS} operations")
        lines = (*statement.lines, *call.lines)
        b.begin(statement.opcode, statement.guard, lines)
        opcode = Opcode(statement.opcode)
        if opcode.name == "call":
            self._call(statement, call, lines)
            return
        start = len(b.operations)
        try:
            if not self._control(opcode, statement.operands, call):
                translation = translation_of(opcode)
                if translation is None:
                    raise ValueError("an unknown instruction")
                translation(b, opcode, *statement.operands)
                if opcode.modifiers:
                    raise ValueError("an unknown variant")
        except (Unreadable, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            del b.operations[start:]
            detail = f" with {error}" if isinstance(error, Unreadable) else ""
            b.stop(f"the instruction `{statement.opcode[:80]}`{detail}")

    def _control(self, opcode: Opcode, operands: tuple[str, ...], call: _Call) -> bool:
        b = self._builder
        if opcode.name == "bra":
            b.emit("branch", [], [], immediate=self._label(*operands)[0])
        elif opcode.name == "brx":
            table, names = self._label(operands[1])
            for index, target in enumerate(names.tables[table]):
                is_chosen = b.compute("compare", "u32", b.read(operands[0]), b.constant(index), variant=EQUAL)
                jump = b.emit("branch", [], [], immediate=self._label(target)[0])
                if jump.guard is not None:
                    raise ValueError("an indexed branch with a guard")
                jump.guard = is_chosen
        elif opcode.name == "ret" and call.return_label is not None:
            b.emit("branch", [], [], immediate=call.return_label)
        elif opcode.name in ("ret", "exit"):
            b.emit("exit", [], [])
        elif opcode.name in ("trap", "brkpt"):
            b.stop(TRAP)
        else:
            return opcode.name == "" and opcode.modifiers == ["branchtargets"]
        return True

    def _call(self, statement: Statement, call: _Call, lines: tuple[Line, ...]) -> None:
        b = self._builder
        operands = list(statement.operands) or [""]
        results = parts_of(operands.pop(0)) if operands[0].startswith("(") and operands[1:] else []
        name, arguments = operands[0], parts_of("".join(operands[1:2]))
        function = self._module.functions.get(name)
        if name in ("vprintf", "__assertfail") and len(arguments) >= 2:
            first, second = b.temporary(), b.temporary()
            for slot, argument in zip((first, second), arguments, strict=False):
                emit_load(b, "b64", [slot], *b.address(f"[{argument}]"), Space.GLOBAL)
            if name == "vprintf":
                b.emit("print", [], [first, second])
            else:
                b.stop(ASSERTION, first)
        elif function is None:
            b.stop("a call through a pointer" if name.startswith("%") else f"a call of `{name[:80]}`")
        elif name in call.functions or len(call.functions) > _MOST_CALL_DEPTH:
            b.stop(f"the recursion of `{name[:80]}`")
        else:
            self._inline(function, [*results, *arguments], statement, _Call(call.functions, lines, None))

    def _inline(self, function: Function, actual: list[str], statement: Statement, call: _Call) -> None:
        b = self._builder
        after = next(self._labels)
        if statement.guard:
            opposite = statement.guard[1:] if statement.guard.startswith("!") else f"!{statement.guard}"
            b.begin(statement.opcode, opposite, call.lines)
            b.emit("branch", [], [], immediate=after)
        formal = [each.name for each in (*function.results, *function.parameters)]
        if len(formal) != len(actual):
            raise Unreadable(f"the call of {function.name[:60]}")
        caller = self._names
        self._names = _Names(None, dict(zip(formal, map(self._look_up, actual), strict=True)))
        self._scope(function.body, _Call((*call.functions, function.name), call.lines, after))
        self._names = caller
        b.emit(ordering.LABEL, [], [], immediate=after)
