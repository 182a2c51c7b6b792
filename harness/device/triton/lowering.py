"""From the IR's nested regions to basic blocks. Calls are inlined."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from harness.device.faults import CannotExecute
from harness.device.triton import hints, ir, loop_skipping, scheduler
from harness.device.triton.basic_blocks import (
    FIRST_VALUE,
    LAUNCH,
    PROGRAMS,
    BasicBlock,
    Edge,
    Loop,
    LoweredFunction,
    Step,
    find_live_registers,
)
from harness.device.triton.operations import BUILDERS, NEEDS_LAUNCH, BuildContext

_COMPUTES = re.compile(
    r"arith\.(add|sub|mul|div|rem|neg|max|min)|math\.|tt\.(reduce|scan|extern|precise)|.*fma"
)
Continuation = Callable[[ir.Operation, list[int]], None]
"""Ends the current block, given a region's terminator and the registers of its operands."""


def lower_kernel(functions: list[ir.Operation], skips_loops: bool = False) -> LoweredFunction:
    by_name = {function.text("sym_name"): function for function in functions}
    (kernel,) = (function for function in functions if function.text("sym_visibility") == "public")
    return _Lowering(by_name, kernel.regions[0], skips_loops).program(kernel.regions[0], captured=[])


class _Lowering:
    def __init__(
        self, functions: dict[str, ir.Operation], root: list[ir.Block], skips_loops: bool = False
    ) -> None:
        self.functions = functions
        self.skips_loops = skips_loops
        self.operations = [*ir.walk(root)]
        self.operations += [
            op
            for function in functions.values()
            if function.regions[0] is not root
            for op in ir.walk(function.regions[0])
        ]
        self.used = {value for operation in self.operations for value in operation.operands}
        self.hinted = hints.hints_on_addresses(self.operations)
        self.registers: list[Any] = [None] * FIRST_VALUE
        self.constants: set[int] = set()
        self.register_of: dict[int, int] = {}
        self.blocks: list[BasicBlock] = []
        self.current = BasicBlock()
        self.largest_tile = 1
        self.has_undefined_lanes = False

    def program(self, region: list[ir.Block], captured: Sequence[int]) -> LoweredFunction:
        """Its parameters are the region's arguments, then the outer values that it uses."""
        self.start(self.current)
        entry = self.current
        entry.parameters = self.define([*region[0].arguments, *captured])
        results = self.call(region, entry.parameters[: len(region[0].arguments)])
        find_live_registers(self.blocks, results, self.constants)
        return LoweredFunction(entry, results, self.registers, self.largest_tile, self.has_undefined_lanes)

    def new_registers(self, count: int) -> list[int]:
        self.registers += [None] * count
        return list(range(len(self.registers) - count, len(self.registers)))

    def define(self, values: Sequence[int]) -> list[int]:
        registers = self.new_registers(len(values))
        self.register_of.update(zip(values, registers, strict=True))
        return registers

    def start(self, block: BasicBlock) -> None:
        block.position = len(self.blocks)
        self.blocks.append(block)
        self.current = block

    def jump(self, target: BasicBlock, arguments: Sequence[int] = ()) -> None:
        self.current.edges = [Edge(target, list(arguments))]

    def branch(self, condition: int, if_true: Edge, if_false: Edge) -> None:
        self.current.condition = condition
        self.current.edges = [if_true, if_false]

    def emit(self, function: Callable[..., Any], inputs: Sequence[int]) -> int:
        (output,) = self.new_registers(1)
        self.current.steps.append(Step(function, list(inputs), [output]))
        return output

    def call(self, region: list[ir.Block], arguments: Sequence[int]) -> list[int]:
        """Lowers a function's body, and returns the registers of its results."""
        returns = [block.operations[-1] for block in region if not block.operations[-1].successors]
        after = BasicBlock(self.new_registers(len(returns[0].operands)))
        self.region(region, arguments, lambda _, results: self.jump(after, results))
        self.start(after)
        return after.parameters

    def region(self, region: list[ir.Block], arguments: Sequence[int], then: Continuation) -> None:
        self.register_of.update(zip(region[0].arguments, arguments, strict=True))
        labelled = {block.label: BasicBlock(self.define(block.arguments)) for block in region[1:]}
        for block in region:
            if block is not region[0]:
                self.start(labelled[block.label])
            *body, last = block.operations
            for operation in body:
                self.operation(operation)
            operands = [self.register_of[value] for value in last.operands]
            targets = [labelled[label] for label in last.successors]
            if last.name == "cf.br":
                self.jump(targets[0], operands)
            elif last.name == "cf.cond_br":
                middle = 1 + len(targets[0].parameters)
                self.branch(
                    operands[0], Edge(targets[0], operands[1:middle]), Edge(targets[1], operands[middle:])
                )
            elif targets:
                raise CannotExecute(last.name)
            else:
                then(last, operands)

    def operation(self, operation: ir.Operation) -> None:
        inputs = [self.register_of[value] for value in operation.operands]
        for each in (
            [operation] if operation.name.startswith("scf.") else ir.walk([ir.Block("", [], [operation])])
        ):
            self.current.sites.update(each.sites)  # With those of a reduction's own function.
        for kind in operation.result_types:
            self.largest_tile = max(self.largest_tile, math.prod(kind.shape))
        match operation.name:
            case "scf.if":
                self.lower_if(operation, inputs)
            case "scf.for":
                self.lower_for(operation, inputs)
            case "scf.while":
                self.lower_while(operation, inputs)
            case "tt.call":
                callee = self.functions[operation.attributes["callee"].removeprefix("@").strip('"')]
                self.register_of.update(
                    zip(operation.results, self.call(callee.regions[0], inputs), strict=True)
                )
            case _:
                self.lower_step(operation, inputs)
        if operation.results and operation.results[0] in self.hinted:
            self.current.steps.append(
                Step(hints.check(operation), [LAUNCH, self.register_of[operation.results[0]]], [])
            )

    def lower_step(self, operation: ir.Operation, inputs: list[int]) -> None:
        outputs = self.define(operation.results)
        combine = None
        try:
            if operation.name not in BUILDERS:
                raise CannotExecute(operation.name)
            if operation.regions:
                combine, captured = self.lower_combine(operation.regions[0])
                inputs = [*inputs, *(self.register_of[value] for value in captured)]
            is_used = any(value in self.used for value in operation.results)
            function = BUILDERS[operation.name](operation, BuildContext(combine, is_used))
        except CannotExecute as error:
            # Only a launch that gets this far is refused.
            self.current.steps.append(Step(_refusal(error), [], outputs))
            return
        if operation.name in NEEDS_LAUNCH:
            inputs = [LAUNCH, PROGRAMS, *inputs]
        elif not inputs and len(outputs) == 1:
            self.registers[outputs[0]] = function()
            self.constants.add(outputs[0])
            return
        self.has_undefined_lanes |= operation.name == "tt.load" and len(operation.operands) == 2
        self.current.arithmetic += _arithmetic_of(operation)
        self.current.steps.append(Step(function, inputs, outputs))

    def lower_combine(self, region: list[ir.Block]) -> tuple[Callable[..., list[Any]], list[int]]:
        """A reduction's own function, run with elements in the place of programs, and what it captures."""
        inside = list(ir.walk(region))
        if any(operation.name in NEEDS_LAUNCH for operation in inside):
            raise CannotExecute("a combine function with side effects")
        defined = {value for operation in inside for value in operation.results}
        for blocks in (region, *(each for operation in inside for each in operation.regions)):
            defined.update(value for block in blocks for value in block.arguments)
        captured = sorted({value for operation in inside for value in operation.operands} - defined)
        called = self.functions if any(operation.name == "tt.call" for operation in inside) else {}
        program = _Lowering(called, region).program(region, captured)
        return lambda count, values: scheduler.run_function(program, count, values), captured

    def lower_if(self, operation: ir.Operation, inputs: list[int]) -> None:
        after = BasicBlock(self.new_registers(len(operation.results)))
        arms = [BasicBlock() if region else after for region in operation.regions]
        self.branch(inputs[0], Edge(arms[0]), Edge(arms[1]))
        for region, arm in zip(operation.regions, arms, strict=True):
            if region:
                self.start(arm)
                self.region(region, [], lambda _, results: self.jump(after, results))
        self.register_of.update(zip(operation.results, after.parameters, strict=True))
        self.start(after)

    def lower_for(self, operation: ir.Operation, inputs: list[int]) -> None:
        first, end, step, *initial = inputs
        header = BasicBlock(self.new_registers(1 + len(initial)))
        index, *carried = header.parameters
        body = BasicBlock()
        after = BasicBlock(self.define(operation.results))
        self.jump(header, [first, *initial])
        self.start(header)
        self.branch(self.emit(np.less, [index, end]), Edge(body), Edge(after, carried))
        self.start(body)
        counters = loop_skipping.counters_of(operation) if self.skips_loops else None

        def next_turn(_: ir.Operation, results: list[int]) -> None:
            if counters is None:
                self.jump(header, [self.emit(np.add, [index, step]), *results])
                return
            following = self.new_registers(len(header.parameters))
            known = [index, end, step, *carried, *results]
            self.current.steps.append(Step(loop_skipping.skip_ahead(counters), known, following))
            self.jump(header, following)

        self.region(operation.regions[0], header.parameters, next_turn)
        self.start(after)

    def lower_while(self, operation: ir.Operation, inputs: list[int]) -> None:
        header = BasicBlock(self.new_registers(len(inputs)))
        body = BasicBlock(self.new_registers(len(operation.results)))
        after = BasicBlock(self.define(operation.results))
        self.jump(header, inputs)
        self.start(header)
        self.region(
            operation.regions[0],
            header.parameters,
            lambda _, values: self.branch(values[0], Edge(body, values[1:]), Edge(after, values[1:])),
        )
        self.start(body)
        self.region(operation.regions[1], body.parameters, lambda _, results: self.jump(header, results))
        inside = [each for region in operation.regions for each in ir.walk(region)]
        polls = any(
            each.name.startswith("tt.atomic") or each.attributes.get("isVolatile") == "true"
            for each in inside
        )
        self.current.loop = Loop(operation.sites[0] if operation.sites else None, polls)
        self.start(after)


def _arithmetic_of(operation: ir.Operation) -> int:
    if not operation.operand_types or not operation.operand_types[0].element.startswith(("f", "bf")):
        return 0
    first = operation.operand_types[0].shape
    if operation.name.startswith("tt.dot"):
        return 2 * math.prod(operation.result_types[0].shape) * first[-1]
    return math.prod(first) * (1 + ("fma" in operation.name)) if _COMPUTES.match(operation.name) else 0


def _refusal(error: CannotExecute) -> Callable[[], NoReturn]:
    reason = str(error)

    def refuse() -> NoReturn:
        raise CannotExecute(reason)

    return refuse
