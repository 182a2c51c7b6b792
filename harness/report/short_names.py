"""Short names for recorded ops, whose dotted paths would fill a report's first screen."""

import collections
import re
from collections.abc import Callable

from harness.model.report import Report

_LONGEST_KEPT = 32


def shortener(report: Report) -> Callable[[str], str]:
    """Returns a function that shortens the long paths in a text, each as far as it still names one op."""
    ops = {*report.run.ops, *(finding.op for finding in report.findings if finding.place)}
    short = {op: _without_modules(op) for op in ops}
    uses = collections.Counter(short.values())
    long = [op for op in ops if len(op) > _LONGEST_KEPT and uses[short[op]] == 1]
    if not long:
        return lambda text: text
    paths = "|".join(map(re.escape, sorted(long, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./])(?:{paths})(?!\w)")
    return lambda text: pattern.sub(lambda found: short[found[0]], text)


def _without_modules(path: str) -> str:
    """A method keeps its class. Anything but a dotted path, such as a script's name, stays as it is."""
    parts = path.split(".")
    if not all(map(str.isidentifier, parts)) or parts[-1] in ("py", "ipynb"):
        return path
    first = next((index for index, part in enumerate(parts) if part[0].isupper()), len(parts) - 1)
    return ".".join(parts[first:])
