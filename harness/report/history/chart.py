"""A history as a picture, and as a page around it."""

import math
from pathlib import Path

from harness.common.files import sole_writer, write_all
from harness.report import metrics, store
from harness.report.formatting import where
from harness.report.history import record, tracks
from harness.report.history.record import History
from harness.report.html import template

PAGE = "history.html"
PICTURE = "history.svg"
_COLUMN = 20
_ROW = 26
_LETTER = 6.8


def _cost_lines(track: tracks.Track) -> list[str]:
    """Each unbroken stretch, as points in the track's row. A row's height is the track's own range."""
    logs = [math.log(cell.cost) if cell.cost else None for cell in track.cells.values()]
    known = [value for value in logs if value is not None]
    middle = (max(known, default=0) + min(known, default=0)) / 2
    span = max(known, default=0) - min(known, default=0)
    lines = [""]
    for column, value in enumerate(logs):
        if value is None:
            lines.append("")
        else:
            y = _ROW / 2 - (value - middle) / max(span, math.log(2)) * (_ROW - 8)
            lines[-1] += f"{column * _COLUMN},{y:.1f} {(column + 1) * _COLUMN},{y:.1f} "
    return [line for line in lines if line]


def render(history: History, name: str) -> str:
    found = tracks.tracks(history)
    return template(f"{name}.jinja").render(
        history=history,
        tracks=found,
        headline=tracks.headline(history),
        conclusion=tracks.conclusion(history, found),
        cost_lines=_cost_lines,
        percent=metrics.percent,
        where=where,
        column=_COLUMN,
        row=_ROW,
        left=round(12 + _LETTER * max((len(track.op) for track in found), default=0)),
        top=round(40 + _LETTER * max(map(len, history.releases), default=0)),
    )


def save(history: History, folder: Path) -> None:
    texts = {name: render(history, name) for name in (PAGE, PICTURE)} | {
        store.HISTORY: record.to_json(history)
    }
    with sole_writer(folder):
        write_all(folder, {folder / name: text for name, text in texts.items()})
