"""Text for people."""

import re
from collections import defaultdict
from collections.abc import Iterable

_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_PREPOSITIONS = ("as ", "at ", "in ", "on ", "with ")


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


def line_ranges(lines: Iterable[int]) -> str:
    """As in `3,8-11`."""
    runs: list[list[int]] = []
    for line in lines:
        if runs and line == runs[-1][-1] + 1:
            runs[-1].append(line)
        else:
            runs.append([line])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def where(input_classes: Iterable[str], most: int | None) -> str:
    classes = list(filter(None, input_classes))
    if "ordinary" in classes and most is not None:
        others = len(set(classes)) - 1
        return "on ordinary inputs" + (f" and {counted(others, 'other kind')}" if others else "")
    # A class that adds a factor to another one here says nothing more.
    parts = {name: set(name.split(", ")) for name in classes}
    plain = [
        name for name in classes if most is None or not any(other < parts[name] for other in parts.values())
    ]
    # "rank 1" and "rank 4" become "rank 1 or 4".
    endings: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(plain):
        start, *rest = name.split() or [name]
        endings[start if len(rest) == 1 else name] += rest if len(rest) == 1 else [""]
    phrases = [
        f"{start} {' or '.join(filter(None, [', '.join(ends[:-1]), ends[-1]]))}".strip()
        for start, ends in endings.items()
    ]
    said = listed(phrases, most, "; ")
    return f"with {said}" if said and not said.startswith(_PREPOSITIONS) else said
