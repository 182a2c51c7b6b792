"""A history in a terminal."""

import itertools
import textwrap

from rich.console import Console
from rich.text import Text

from harness.report import metrics
from harness.report.formatting import printable
from harness.report.history import tracks
from harness.report.history.record import History, Presence
from harness.report.history.tracks import OpInRelease

_LEGEND = ". right  X a bug came  x still wrong  o fixed  ? not checked  (blank) no such op"
_COSTS = "+ costs more than in the release before  - costs less"


def _sign(cell: OpInRelease) -> tuple[str, str]:
    if cell.bugs:
        return ("X", "bold red") if cell.came else ("x", "red")
    if cell.presence is Presence.CHECKED:
        return ("o", "bold green") if cell.went else (".", "")
    return (" ", "") if cell.presence is Presence.ABSENT else ("?", "yellow")


def render(history: History, console: Console, everything: bool = False) -> None:
    def show(text: str, indent: str = "", style: str = "") -> None:
        wrapped = textwrap.wrap(printable(text), max(40, min(console.width, 110)), subsequent_indent=indent)
        console.print(Text("\n".join(wrapped), style), soft_wrap=True)

    found = tracks.tracks(history)
    show(tracks.headline(history), style="bold")
    margin = max((len(printable(track.op)) for track in found), default=0) + 1
    fit = max(8, (console.width - margin) // 2)
    for start in range(0, len(history.releases), fit):
        names = history.releases[start : start + fit]
        console.print()
        # Each release's name runs downwards, and ends above its column.
        for letters in reversed(
            list(itertools.zip_longest(*(printable(n)[::-1] for n in names), fillvalue=" "))
        ):
            console.print(Text((" " * margin + " ".join(letters)).rstrip(), "dim"), soft_wrap=True)
        for track in found:
            row = Text(printable(track.op).ljust(margin))
            for cell in (track.cells[name] for name in names):
                row.append(*_sign(cell)).append(" +-"[cell.moved], "bold")
            row.rstrip()
            console.print(row, soft_wrap=True)
    console.print()
    show(_LEGEND, style="dim")
    show(_COSTS, style="dim")
    console.print()
    for track in found:
        moves = [f"{metrics.percent(c.step)} in {name}" for name, c in track.cells.items() if c.moved]
        lines = track.bugs(8 if everything else 2)
        if moves:
            lines.append(f"{track.metric} {', '.join(moves)}")
        if lines and (everything or history.named or len(found) <= 8):
            show(track.op, style="bold")
            for line in lines:
                show(f"  {line}", "    ")
    for name, why in history.skipped.items():
        show(f"{name} was skipped: {why}", "  ", "yellow")
    show(tracks.conclusion(history, found), style="bold")
