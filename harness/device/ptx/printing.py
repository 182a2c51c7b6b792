"""`printf` in a kernel."""

import ctypes
import re
import struct

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh?|ll?|z)?([diouxXcfFeEgGaAsp%])")


def formatted(template: int, arguments: bytes) -> str:
    """`template` is an address. Each argument is aligned to its own size."""
    offset = 0

    def convert(found: re.Match[str]) -> str:
        nonlocal offset
        options, length, kind = found.groups("")
        if kind == "%":
            return kind
        is_long = length[:1] in ("l", "z") or kind in "sp"
        code = "d" if kind in "fFeEgGaA" else "iq"[is_long] if kind in "dic" else "IQ"[is_long]
        size = struct.calcsize(code)
        offset = -(-offset // size) * size + size
        if offset > len(arguments):
            return found[0]
        (value,) = struct.unpack_from(code, arguments, offset - size)
        if kind in "aAp":
            return hex(value) if kind == "p" else value.hex()
        return f"%{options}{kind}" % (_text(value) if kind == "s" else value % 256 if kind == "c" else value)

    return _CONVERSION.sub(convert, _text(template))


def _text(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace") if address else "(null)"
