"""Text for people."""

import re
from collections.abc import Iterable

_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Control characters spelt out, so that text from a package cannot drive a terminal or break XML."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def listed(items: Iterable[str], most: int | None = None, joint: str = ", ") -> str:
    names = list(dict.fromkeys(items))
    if most is not None and len(names) > most + 1:
        return f"{joint.join(names[:most])} and {len(names) - most} more"
    return joint.join(names)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
