"""GitHub workflow commands that mark the lines which caused each regression."""

import os
from pathlib import Path

from harness.model.report import Report
from harness.report import digest, formatting, summary
from harness.report.digest.entry import plain

_MOST_OF_A_KIND = 10
"""GitHub shows no more errors, and no more warnings, for one step."""


def _escaped(text: str, in_property: bool = False) -> str:
    text = formatting.printable(text).replace("%", "%25").replace("\n", "%0A")
    return text.replace(":", "%3A").replace(",", "%2C") if in_property else text


def _in_checkout(file: str) -> str:
    """A report names files as they are installed; a checkout may keep them in a folder such as src."""
    found = next(filter(os.path.isfile, (f"{top}/{file}" for top in ("src", "python", "lib"))), file)
    # GitHub wants it from the top of the repository, which may be above the project.
    workspace = os.environ.get("GITHUB_WORKSPACE")
    return os.path.relpath(found, workspace) if workspace and Path.cwd().is_relative_to(workspace) else found


def render(report: Report, everything: bool = False) -> str:
    commands = []
    if report.changed_lines or report.unchecked:
        commands.append(f"::notice title=kernel-harness::{_escaped(summary.answer(report))}\n")
    for each in report.unchecked[:_MOST_OF_A_KIND]:
        place = f"file={_escaped(_in_checkout(each.file), True)},line={min(each.lines, default=1)}"
        message = ": ".join(filter(None, [each.symbol, each.advice]))
        commands.append(f"::warning {place},title=Unchecked::{_escaped(message)}\n")
    firsts, further = [], []
    for entry in digest.entries(report):
        if entry.tone != "bad":
            continue
        title = f"title={_escaped(entry.label.capitalize(), True)}"
        message = _escaped("\n".join(map(plain, [entry.title, *entry.lines])))
        places = dict.fromkeys((c.file, c.line) for f in entry.findings for c in f.cause if c.proven)
        spots = [f"file={_escaped(_in_checkout(file), True)},line={max(line, 1)}," for file, line in places]
        first, *rest = (f"::error {spot}{title}::{message}\n" for spot in spots or [""])
        firsts.append(first)
        further += rest
    # Each regression gets a place before any gets a second, and the last place counts those that get none.
    if len(firsts) > _MOST_OF_A_KIND:
        left_out = len(firsts) - _MOST_OF_A_KIND + 1
        firsts[-left_out:] = [f"::error title=kernel-harness::{left_out} more are in the job's summary.\n"]
    return "".join([*commands, *[*firsts, *further][:_MOST_OF_A_KIND]])
