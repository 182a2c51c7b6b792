"""Loads, stores, atomics, asynchronous copies and fences."""

from harness.device.ptx.builder import Builder, Flag, Opcode, Slot, Space, integer_type
from harness.device.ptx.instructions.floats import format_of
from harness.device.ptx.instructions.registry import translates
from harness.device.ptx.syntax import bits_of, parts_of

_SPACES = {"global": Space.GLOBAL, "const": Space.GLOBAL, "shared": Space.SHARED, "local": Space.LOCAL}
_SPACES["shared::cta"] = Space.SHARED
_HINTS = r"nc|weak|ca|cg|cs|lu|wb|wt|cta|gpu|sys|L[12]::.*"
"""Of caches and scopes. They change no result here."""
_ATOMICS = ("add", "inc", "dec", "f32", "f64", "narrow", "min", "max", "and", "or", "xor", "exch", "cas")
"""As `Atomic` in executor/accesses.h."""


def take_space(opcode: Opcode) -> Space:
    """Without one, an address is generic. Those of global memory are too."""
    if opcode.take("param", "param::entry", "param::func"):
        # A device function's parameters are local, and an address tells which kind it is of.
        return Space.PARAMETERS if opcode.name in ("cvta", "isspacep") else Space.GLOBAL
    return _SPACES[opcode.take(*_SPACES) or "global"]


def _take_ordering(opcode: Opcode) -> int:
    opcode.take_matching(_HINTS)
    order = opcode.take("volatile", "relaxed", "acquire", "release", "acq_rel", "cv")
    return Flag.VOLATILE * bool(order) | Flag.RELEASES * (order in ("release", "acq_rel"))


def _take_vector(opcode: Opcode, operand: str) -> list[str]:
    parts = parts_of(operand)
    if len(parts) != int(opcode.take("v2", "v4")[1:] or 1):
        raise ValueError("the vector has another length")
    return parts


def emit_load(
    b: Builder, kind: str, targets: list[Slot], base: Slot, offset: int, space: Space, flags: int = 0
) -> None:
    b.emit(
        f"load.{bits_of(kind)}",
        targets,
        [base],
        flags,
        type=integer_type(kind),
        space=space,
        immediate=offset,
    )


def emit_store(
    b: Builder, kind: str, values: list[Slot], base: Slot, offset: int, space: Space, flags: int = 0
) -> None:
    b.emit(f"store.{bits_of(kind)}.{len(values)}", [], [base, *values], flags, space=space, immediate=offset)


@translates("ld", "ldu")
def load(b: Builder, opcode: Opcode, target: str, address: str, *_policy: str) -> None:
    targets = [b.target(each) for each in _take_vector(opcode, target)]
    emit_load(b, opcode.type, targets, *b.address(address), take_space(opcode), _take_ordering(opcode))


@translates("st")
def store(b: Builder, opcode: Opcode, address: str, source: str, *_policy: str) -> None:
    values = [b.read(each, opcode.type) for each in _take_vector(opcode, source)]
    emit_store(b, opcode.type, values, *b.address(address), take_space(opcode), _take_ordering(opcode))


@translates("atom")
def atomic(b: Builder, opcode: Opcode, target: str, address: str, *operands: str) -> None:
    kind = opcode.type
    name = opcode.take(*_ATOMICS)
    opcode.take("noftz")
    variant = _ATOMICS.index(kind if name == "add" and kind in _ATOMICS else name)
    if "f" in kind and kind not in _ATOMICS:
        if name != "add":
            raise ValueError("narrow floats are only added")
        variant = _ATOMICS.index("narrow") | format_of(kind.removesuffix("x2")) << 8
    base, offset = b.address(address)
    fields = {"type": integer_type(kind), "space": take_space(opcode), "variant": variant}
    flags = _take_ordering(opcode)
    values = _take_vector(opcode, operands[0])
    targets = [[b.target(each)] for each in parts_of(target)] or [[] for _ in values]
    for index, (result, value) in enumerate(zip(targets, values, strict=True)):
        sources = [base, *(b.read(each, kind) for each in (value, *operands[1 : 1 + (name == "cas")]))]
        place = offset + index * bits_of(kind) // 8
        b.emit(f"atomic.{bits_of(kind)}", result, sources, flags, immediate=place, **fields)


@translates("red")
def reduce(b: Builder, opcode: Opcode, address: str, *operands: str) -> None:
    atomic(b, opcode, "", address, *operands)


@translates("cp")
def copy_asynchronously(b: Builder, opcode: Opcode, *operands: str) -> None:
    if not opcode.take("async") or "bulk" in opcode.modifiers:
        raise ValueError("only plain asynchronous copies")
    step = opcode.take("commit_group", "wait_group", "wait_all")
    if step in ("commit_group", "wait_all"):
        b.emit("commit_copies", [], [])
    if step in ("wait_group", "wait_all"):
        b.emit("await_copies", [], [b.constant(0)], immediate=int(operands[0], 0) % 2**16 if operands else 0)
    if step:
        return
    has_policy = "L2::cache_hint" in opcode.modifiers
    opcode.take_matching(rf"{_HINTS}|global|shared|shared::cta")
    to, source, length, *wanted = operands[: len(operands) - has_policy]
    size = {"4": 4, "8": 8, "16": 16}[length]
    addresses = [b.read(each.strip("[] ")) for each in (to, source)]
    count = b.read(wanted[0]) if wanted else b.constant(size)
    if wanted and b.is_predicate(wanted[0]):  # Whether to ignore the source.
        count = b.compute("select", "u32", b.constant(0), b.constant(size), count)
    b.emit("start_copy", [], [*addresses, count], immediate=size)


@translates("membar", "fence")
def fence(b: Builder, opcode: Opcode) -> None:
    opcode.take_matching(r"cta|gl|gpu|sys|sc|acq_rel|acquire|release")
    b.emit("fence", [], [])


@translates(
    "prefetch", "prefetchu", "nanosleep", "griddepcontrol", "createpolicy", "discard", "applypriority"
)
def hint(b: Builder, opcode: Opcode, *_: str) -> None:
    """They change when things happen, and here one launch ends before the next begins."""
    opcode.modifiers.clear()
