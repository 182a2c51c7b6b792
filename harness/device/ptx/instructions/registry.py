"""The table of translations. Each takes a builder, the opcode, and the operands as they are written."""

from collections.abc import Callable

from harness.device.ptx.builder import Opcode

Translation = Callable[..., None]
_TABLE: dict[tuple[str, bool | None], Translation] = {}


def is_float(kind: str) -> bool:
    return kind.startswith(("f", "bf", "tf", "e"))


def translates(*names: str, of_floats: bool | None = None) -> Callable[[Translation], Translation]:
    """`of_floats` is for a name that integers and floats share."""

    def register(translation: Translation) -> Translation:
        _TABLE.update({(name, of_floats): translation for name in names})
        return translation

    return register


def translation_of(opcode: Opcode) -> Translation | None:
    return _TABLE.get((opcode.name, None)) or _TABLE.get((opcode.name, any(map(is_float, opcode.types[-1:]))))
