"""The report in a terminal."""

import re
import textwrap
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.model.report import Report
from harness.report import digest, formatting, summary
from harness.report.digest.entry import plain

_STYLES = {"bad": "bold red", "warning": "bold yellow", "good": "bold green", "plain": "bold"}
_VERDICTS = {"regressed": "bold red", "incomplete": "bold yellow", "clean": "bold green"}
_SIGNS = {"+": "green", "-": "red"}
_MARGIN = 12


def render(report: Report, console: Console, folder: Path, everything: bool = False) -> None:
    width = max(40, min(console.width, 110))

    def show(
        text: str,
        label: str = "",
        style: str = "",
        margin: int = _MARGIN,
        text_style: str = "",
        hanging: str = "",
    ) -> None:
        for paragraph in formatting.printable(text).splitlines():
            # A path or a command stays whole, so that it can be copied.
            for line in textwrap.wrap(
                paragraph,
                width - margin,
                subsequent_indent=hanging,
                break_long_words=False,
                break_on_hyphens=False,
            ):
                line = re.sub(
                    r"^(\s*)::", r"\1: :", line
                )  # GitHub would run such a line of its log as a command.
                console.print(Text.assemble((label.ljust(margin), style), (line, text_style)), soft_wrap=True)
                label = ""

    headline = " ".join(formatting.printable(summary.headline(report)).splitlines())
    console.print(Text(headline, _VERDICTS[summary.tone(report)]), soft_wrap=True)
    for line in summary.scope(report):
        show(line, margin=headline.index("  ") + 2)
    entries = digest.entries(report, everything)
    if entries:
        console.print()
    indent = " " * (_MARGIN + 2)
    for entry in entries:
        show(plain(entry.title), entry.label, _STYLES[entry.tone])
        for line in formatting.printable("\n".join(hunk.diff for hunk in entry.hunks)).splitlines():
            code = Text((indent + line).rstrip(), _SIGNS.get(line[:1], ""))
            if not everything and len(code) > width:
                code = code[: width - 3] + "..."
            console.print(code, soft_wrap=True)
        for detail in entry.lines:
            show(plain(detail), margin=len(indent), hanging="  ")
        if entry.script:
            command = formatting.printable(summary.reproduce(report, folder / entry.script))
            console.print(Text(f"{indent}reproduce: {command}"), soft_wrap=True)
    if everything:
        for shim in dict.fromkeys(shim for side in (report.old, report.new) if side for shim in side.shims):
            show(shim, "ADAPTED", "bold")
    closing = summary.footer(report)
    if closing:
        console.print()
        show(closing, margin=0, text_style="dim")
