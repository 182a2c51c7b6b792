"""The report in a terminal."""

import re
import shlex
import textwrap
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.report import digest, formatting, summary
from harness.report.model import Report

_STYLES = {"bad": "bold red", "warning": "bold yellow", "good": "bold green", "plain": "bold"}
_VERDICTS = {"regressed": "bold red", "incomplete": "bold yellow", "clean": "bold green"}
_MARGIN = 12


def render(report: Report, console: Console, folder: Path, everything: bool = False) -> None:
    width = max(40, min(console.width, 110))

    def show(
        text: str, label: str = "", style: str = "", margin: int = _MARGIN, text_style: str = ""
    ) -> None:
        for paragraph in formatting.printable(text).splitlines():
            # A path or a command stays whole, so that it can be copied.
            for line in textwrap.wrap(
                paragraph, width - margin, break_long_words=False, break_on_hyphens=False
            ):
                line = re.sub("^::", ": :", line)  # GitHub would run such a line of its log as a command.
                console.print(Text.assemble((label.ljust(margin), style), (line, text_style)), soft_wrap=True)
                label = ""

    show(summary.headline(report), margin=0, text_style=_VERDICTS[report.verdict])
    console.print()
    previous = ""
    for entry in digest.entries(report, everything):
        show(entry.title, entry.label, _STYLES[entry.tone])
        for line in entry.lines:
            show(line, margin=_MARGIN + 2)
        if entry.script:
            command = formatting.printable(
                f"reproduce: {summary.runner(report)} {shlex.quote(str(folder / entry.script))}"
            )
            console.print(Text(" " * (_MARGIN + 2) + command), soft_wrap=True)
        hunks = "\n".join(
            dict.fromkeys(cause.diff for f in entry.findings for cause in f.cause if cause.proven)
        )
        if everything and hunks != previous:
            for line in formatting.printable(hunks).splitlines():
                colour = {"+": "green", "-": "red"}.get(line[:1], "")
                console.print(Text((" " * (_MARGIN + 2) + line).rstrip(), colour), soft_wrap=True)
            previous = hunks
    if everything:
        for shim in dict.fromkeys(shim for side in (report.old, report.new) if side for shim in side.shims):
            show(shim, "SHIM", "bold")
    closing = summary.footer(report)
    if closing:
        console.print()
        show(closing, margin=0, text_style="dim")
