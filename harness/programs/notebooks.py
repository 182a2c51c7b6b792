"""A Jupyter notebook as the source of a script, and that script's lines as the notebook's cells."""

import ast
import bisect
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from harness.common.errors import UsageError
from harness.common.files import read_json

_MAGIC = re.compile(r"(\s*)(?:[\w, ]+=\s*)?([%!])(\w*)\s*(.*)")
_RUNS_ITS_CODE = ("time", "timeit", "capture", "prun")


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""


class _File(msgspec.Struct):
    cells: list[_Cell]


@dataclass(frozen=True)
class Notebook:
    name: str
    source: str
    starts: list[int]
    """The first line of each cell in `source`."""
    skipped: int
    """How many shell commands and magics were left out."""

    def with_cells(self, text: str) -> str:
        """`train.ipynb:14` becomes `train.ipynb, cell 3, line 2`."""

        def cell(match: re.Match[str]) -> str:
            index = bisect.bisect(self.starts, int(match[1])) - 1
            return f"{self.name}, cell {index + 1}, line {int(match[1]) - self.starts[index] + 1}"

        return re.sub(rf"{re.escape(self.name)}:(\d+)", cell, text)


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def read_notebook(path: Path) -> Notebook:
    try:
        cells = msgspec.convert(read_json(path), _File).cells
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a Jupyter notebook of format 4: {error}. Save it again.") from None
    lines: list[str] = []
    starts = []
    skipped = 0
    for cell in cells:
        starts.append(len(lines) + 1)
        text = "".join(cell.source).replace("\r\n", "\n") if cell.cell_type == "code" else ""
        own = text.split("\n")
        if not _is_python(text):
            own, left_out = _without_magics(own)
            skipped += left_out
        lines += own
    return Notebook(path.name, "\n".join(lines) + "\n", starts, skipped)


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True


def _without_magics(lines: list[str]) -> tuple[list[str], int]:
    """Each line keeps its number."""
    whole_cell = re.match(r"\s*%%(\w+)", "\n".join(lines))
    if whole_cell and whole_cell[1] not in _RUNS_ITS_CODE:
        return [""] * len(lines), 1
    kept: list[str] = []
    skipped = 0
    continues = False
    for line in lines:
        magic = _MAGIC.fullmatch(line)
        # A line of Python may begin with an operator, if it continues the one before.
        is_magic = magic and _is_python("\n".join([*kept, f"{magic[1]}pass"]))
        if continues or line.lstrip().startswith("%%"):
            kept.append("")
        elif not (magic and is_magic):
            kept.append(line)
        elif magic[2] == "%" and magic[3] in _RUNS_ITS_CODE and _is_python(magic[4]):
            kept.append(magic[1] + magic[4])
        elif (
            magic[2] == "%" and magic[3] == "env" and (setting := re.fullmatch(r"(\w+)[= ]\s*(.*)", magic[4]))
        ):
            kept.append(f"{magic[1]}__import__('os').environ[{setting[1]!r}] = {setting[2]!r}")
        elif magic[2] == "%" and magic[3] == "cd":
            kept.append(f"{magic[1]}__import__('os').chdir({magic[4]!r})")
        else:
            kept.append(f"{magic[1]}pass")
            skipped += 1
        continues = (continues or bool(is_magic)) and line.endswith("\\")
    return kept, skipped
