"""The report as a pull-request comment or a job summary."""

import re

from harness.report import digest, formatting, summary
from harness.report.model import Report

MAX_BYTES = 60_000
"""GitHub takes 65,536 characters in a comment."""
_MARKS = {"bad": "🔴", "warning": "🟡", "good": "🟢", "plain": "⚪"}


def _text(text: str) -> str:
    """No markup, link or mention survives: the joiner is invisible and ends what GitHub would link."""
    escaped = re.sub(r"([\\`*_\[\]<>&|~$!])", r"\\\1", " ".join(formatting.printable(text).split()))
    escaped = re.sub(r"(?i)(@|#(?=\d)|GH(?=-\d)|:(?=//)|www(?=\.))", "\\1\u2060", escaped)
    return re.sub(r"^([#+=-]|\d+(?=[.)]))", "\u2060\\1", escaped)


def _fenced(diff: str) -> list[str]:
    lines = [line[:300] + "..." * (len(line) > 300) for line in formatting.printable(diff).split("\n")]
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", "\n".join(lines))), default=0))
    return [f"  {line}" for line in (f"{fence}diff", *lines, fence)]


def render(report: Report, everything: bool = False) -> str:
    mark = {"regressed": "bad", "incomplete": "warning", "clean": "good"}[report.verdict]
    blocks = [f"### {_MARKS[mark]} {_text(summary.headline(report)[:1000])}\n"]
    shown = set[str]()
    closing = f"\n<sub>{_text(summary.footer(report)[:1000])}</sub>\n"
    entries = digest.entries(report, everything)
    room = MAX_BYTES - len((blocks[0] + closing).encode()) - 100
    for number, entry in enumerate(entries):
        lines = [f"- {_MARKS[entry.tone]} **{entry.label.capitalize()}** {_text(entry.title[:2000])}"]
        lines += [f"  - {_text(line[:2000])}" for line in entry.lines]
        for diff in dict.fromkeys(c.diff for f in entry.findings for c in f.cause if c.proven and c.diff):
            lines += [] if diff in shown else _fenced(diff)
            shown.add(diff)
        room = room - len((block := "\n".join(lines)).encode()) - 1
        if room < 0:
            blocks.append(f"- and {len(entries) - number} more, in the full report")
            break
        blocks.append(block)
    return "\n".join(blocks) + "\n" + closing
