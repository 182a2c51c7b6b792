"""Makes host code set a byte for each of the project's lines that it runs, by editing its assembly.

The inserted instruction changes no register and no flag, and a worker can read and clear the bytes after each
call in microseconds, which gcov's files would not allow. It is written for x86-64. On another processor no
line of host code is counted.
"""

import platform
import re
from collections.abc import Callable

IS_AVAILABLE = platform.machine() == "x86_64"
_DIRECTIVE = re.compile(
    r'^\t\.(?:file\s+(\d+)\s[^\n]*"([^"\n]*)"|loc\s+(\d+)\s+(\d+)|(cfi_startproc|cfi_endproc))([^\n]*)', re.M
)


def instrumented(
    assembly: str, symbol: str, name_of: Callable[[str], str]
) -> tuple[str, list[tuple[str, int]]]:
    """With the file and the line of each byte of `symbol`. `name_of` is empty for a foreign file."""
    names: dict[str, str] = {}
    places: dict[tuple[str, int], int] = {}
    is_statement = True
    is_in_function = False
    pending: list[str] = []

    def with_flag(found: re.Match[str]) -> str:
        nonlocal is_statement, is_in_function
        declared, path, file, line, boundary, options = found.groups()
        if declared:
            names[declared] = name_of(path)
        elif boundary:
            is_in_function = boundary == "cfi_startproc"
        elif "is_stmt" in options:  # It holds for the directives that follow.
            is_statement = "is_stmt 1" in options
        if is_statement and names.get(file) and int(line):
            index = places.setdefault((names[file], int(line)), len(places))
            pending.append(f"\n\tmovb $1, .Lharness_lines+{index}(%rip)")
        # An instruction before a function's start would put its tables for exceptions out of step.
        inserted = "".join(pending) if is_in_function else ""
        if inserted:
            pending.clear()
        return found[0] + inserted

    text = _DIRECTIVE.sub(with_flag, assembly) if IS_AVAILABLE else assembly
    size = len(places) + 1
    text += f"\n\t.bss\n\t.globl {symbol}\n\t.size {symbol}, {size}\n"
    text += f"{symbol}:\n.Lharness_lines:\n\t.zero {size}\n"
    return text, list(places)
