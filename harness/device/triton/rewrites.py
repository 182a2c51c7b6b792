"""Changes a kernel's IR where Triton's NVIDIA back end would change its arithmetic.

The device runs the IR as the front end leaves it. The back end then fuses products into sums, and picks
instructions by the launch's options, the card, and where an operand comes from. Those choices are made here,
and left on the operations as the attributes below, so that a builder needs only the operation itself.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import triton

from harness.device.triton import ir

NEGATES_PRODUCT = "device.negates_product"
NEGATES_ADDEND = "device.negates_addend"
FLUSHES = "device.flushes"
"""The operation is in libdevice, which is built to take float32's subnormals as zero."""
HAS_CONSTANT_DIVISOR = "device.has_constant_divisor"
IS_SYMMETRIC = "device.is_symmetric"
"""A clamp from `-limit` to `limit`, which is one instruction from Hopper on."""
WRAPS = "device.wraps"
"""A histogram that looks only at the low bits of a value, as it does before Triton 3.8."""
ASSEMBLY_WITH_LAUNCH = "device.inline_asm_with_launch"
"""The name for inline assembly that reads where its program runs."""

LAUNCH_REGISTERS = ("%smid", "%nsmid", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"))

_IN_LIBDEVICE = (
    "tt.extern_elementwise", "math.sqrt", "math.rsqrt", "math.exp2", "math.floor", "math.ceil", "math.sin",
    "math.erf",
)  # fmt: skip
_HOISTED = ("arith.", "math.", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.make_range")
_FIRST_WITH_SYMMETRIC_CLAMP = 90

_Origins = dict[int, ir.Operation]
"""The operation that gives each value."""


def as_compiled(functions: list[ir.Operation], options: Any) -> list[ir.Operation]:
    """Rewrites the functions in place, and returns them. `options` are the back end's, for this launch."""
    module = [ir.Block("", [], functions)]
    operations = list(ir.walk(module))
    origins = {value: operation for operation in operations for value in operation.results}
    for operation in operations:
        _mark(operation, origins, options)
    if options.enable_fp_fusion:
        uses = Counter(value for operation in operations for value in operation.operands)
        for owner in operations:
            for block in (block for region in owner.regions for block in region):
                _fuse(block, uses, is_loop=owner.name in ("scf.for", "scf.while"))
    return functions


def _mark(op: ir.Operation, origins: _Origins, options: Any) -> None:
    if op.name in _IN_LIBDEVICE and getattr(options, "enable_reflect_ftz", True):
        op.attributes[FLUSHES] = ""
    elif op.name == "arith.divf" and _constant(op.operands[1], origins) is not None:
        op.attributes[HAS_CONSTANT_DIVISOR] = ""
    elif op.name == "tt.clampf" and _are_opposite(op.operands[1], op.operands[2], origins):
        if int(options.arch.removeprefix("sm")) >= _FIRST_WITH_SYMMETRIC_CLAMP:
            op.attributes[IS_SYMMETRIC] = ""
    elif op.name == "tt.histogram" and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8):
        op.attributes[WRAPS] = ""
    elif op.name == "tt.elementwise_inline_asm" and any(
        name in op.text("asm_string") for name in LAUNCH_REGISTERS
    ):
        op.name = ASSEMBLY_WITH_LAUNCH


def _operands_of(name: str, value: int, origins: _Origins) -> Sequence[int]:
    """Empty unless an operation of this name gives the value."""
    origin = origins.get(value)
    return origin.operands if origin and origin.name == name else ()


def _constant(value: int, origins: _Origins) -> str | None:
    """As MLIR writes it."""
    origin = origins.get(value)
    if origin is None or origin.name != "arith.constant":
        return None
    return origin.attributes["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")


def _are_opposite(low: int, high: int, origins: _Origins) -> bool:
    """Only in the forms that the back end recognises."""
    scalars = [*_operands_of("tt.splat", low, origins), *_operands_of("tt.splat", high, origins)]
    if len(scalars) == 2:
        return scalars[1] in _operands_of("arith.negf", scalars[0], origins)
    if difference := _operands_of("arith.subf", low, origins):
        return difference[1] == high and _constant(difference[0], origins) == "0.000000e+00"
    if high in _operands_of("arith.negf", low, origins):
        return True
    limit = _constant(high, origins)
    return limit is not None and _constant(low, origins) == f"-{limit}"


def _fuse(block: ir.Block, uses: Counter[int], is_loop: bool) -> None:
    """Turns each sum with a product of the same basic block into a fused multiply-add, as LLVM does.

    It does so even if the product has other uses, and those then see it rounded. Of two products it takes the
    one with fewer uses, or else the first. A product that a loop does not change has been moved out of the
    loop by then, and is not fused.
    """
    products: dict[int, tuple[ir.Operation, bool]] = {}  # With whether the value is its negation.
    varying = set(block.arguments)
    fused = set()
    for op in block.operations:
        if not is_loop or not op.name.startswith(_HOISTED) or not varying.isdisjoint(op.operands):
            varying.update(op.results)
        if op.name.startswith("scf."):
            products.clear()
        elif op.name == "arith.mulf" and op.results[0] in varying:
            products[op.results[0]] = (op, False)
        elif op.name == "arith.negf" and op.operands[0] in products:
            product, is_negated = products[op.operands[0]]
            products[op.results[0]] = (product, not is_negated)
        elif op.name in ("arith.addf", "arith.subf"):
            sides = [side for side in (0, 1) if op.operands[side] in products]
            if sides:
                side = min(sides, key=lambda each: uses[op.operands[each]])
                fused.add(op.operands[side])
                uses[op.operands[side]] -= 1
                _absorb(op, side, *products[op.operands[side]])
    unused = {value for value in fused if not uses[value]}
    block.operations[:] = [op for op in block.operations if unused.isdisjoint(op.results)]


def _absorb(total: ir.Operation, side: int, product: ir.Operation, is_negated: bool) -> None:
    """Makes a fused multiply-add of the sum or difference that has the product on this side."""
    subtracts = total.name == "arith.subf"
    if is_negated != (subtracts and side == 1):
        total.attributes[NEGATES_PRODUCT] = ""
    if subtracts and side == 0:
        total.attributes[NEGATES_ADDEND] = ""
    total.name = "math.fma"
    total.operands = [*product.operands, total.operands[1 - side]]
    total.operand_types = [*product.operand_types, total.result_types[0]]
    total.sites = [*total.sites, *product.sites]  # The product's line has run as well.
