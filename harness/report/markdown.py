"""The report as a pull-request comment or a job summary."""

import re

from harness.model.report import Report
from harness.report import digest, formatting, summary
from harness.report.digest.entry import Code, Entry, Line, pieces

MAX_BYTES = 60_000
"""GitHub takes 65,536 characters in a comment."""
_LONGEST_PIECE = 2000
_MARKS = {"bad": "🔴", "warning": "🟡", "good": "🟢", "plain": "⚪"}


def _text(text: str) -> str:
    """No markup, link or mention survives: the joiner is invisible and ends what GitHub would link."""
    escaped = re.sub(r"([\\`*_\[\]<>&|~$!])", r"\\\1", " ".join(formatting.printable(text).split()))
    escaped = re.sub(r"(?i)(@|#(?=\d)|GH(?=-\d)|:(?=//)|www(?=\.))", "\\1\u2060", escaped)
    return re.sub(r"^([#+=-]|\d+(?=[.)]))", "\u2060\\1", escaped)


def _code(text: str) -> str:
    """Nothing is markup in a code span, so long as it holds no line break and none of its own delimiter."""
    text = formatting.printable(text).replace("\n", "\\n")
    ticks = "`" * (1 + _most_ticks(text))
    space = " " if len(ticks) > 1 or text != text.strip() or not text else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def _most_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _line(line: Line) -> str:
    written = ""
    for piece in pieces(line):
        if isinstance(piece, Code):
            written += _code(piece[:_LONGEST_PIECE])
        else:
            before, after = (" " if end.isspace() else "" for end in (piece[:1], piece[-1:]))
            written += before + _text(piece[:_LONGEST_PIECE]) + after
    return written.strip()


def _block(report: Report, entry: Entry) -> str:
    lines = [f"- {_MARKS[entry.tone]} **{entry.label.capitalize()}** {_line(entry.title)}"]
    for hunk in entry.hunks:
        lines += _fenced(hunk.diff)
    lines += [f"  - {_line(line)}" for line in entry.lines]
    if entry.script:
        lines.append(
            f"  - reproduce, in the report's folder: {_code(summary.reproduce(report, entry.script))}"
        )
    return "\n".join(lines)


def _fenced(diff: str) -> list[str]:
    lines = [
        f"{line[:300]}..." if len(line) > 300 else line for line in formatting.printable(diff).split("\n")
    ]
    fence = "`" * max(3, 1 + _most_ticks("\n".join(lines)))
    return [f"  {line}" for line in (f"{fence}diff", *lines, fence)]


def render(report: Report, everything: bool = False) -> str:
    mark = {"regressed": "bad", "incomplete": "warning", "clean": "good"}[summary.tone(report)]
    blocks = [f"### {_MARKS[mark]} {_text(summary.headline(report)[:1000])}\n"]
    blocks[0] += "".join(f"\n{_text(line[:1000])}\n" for line in summary.scope(report))
    closing = f"\n<sub>{_text(summary.footer(report)[:1000])}</sub>\n"
    entries = digest.entries(report, everything)
    room = MAX_BYTES - len((blocks[0] + closing).encode()) - 100
    for number, entry in enumerate(entries):
        block = _block(report, entry)
        room -= len(block.encode()) + 1
        if room < 0:
            blocks.append(f"- and {len(entries) - number} more, in the full report")
            break
        blocks.append(block)
    return "\n".join(blocks) + "\n" + closing
