"""The figures as a Markdown table, each against its goal."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.impl_speed.timing import Figures
from harness.report.metrics import amount, metric


@dataclass(frozen=True)
class Line:
    against: str
    figure: str
    ratio: str = ""
    goal: str = ""
    met: bool | None = None
    """None where there is no goal, or no figure to hold against it."""


def lines(figures: Figures) -> Iterator[Line]:
    goal, own = figures.goal, statistics.median(figures.own) if figures.own else None
    most = f"at most {goal.over_floor}" if goal.over_floor else ""
    if own and figures.floor:
        over = own / figures.floor
        met = over <= goal.over_floor if goal.over_floor else None
        yield Line("floor", amount(figures.floor, "seconds"), f"{over:.2f} times the floor", most, met)
    elif most:
        yield Line("floor", "not measured", goal=most)
    for peer, least in goal.peers.items():
        theirs, wanted = figures.peers[peer], f"at least {least:.3g}" if least else ""
        if isinstance(theirs, str):
            yield Line(peer.name, " ".join(theirs.replace("|", "/").split()), goal=wanted)
        elif own:
            met = theirs / own >= least if least else None
            yield Line(peer.name, amount(theirs, "seconds"), f"{theirs / own:.2f} times as fast", wanted, met)
    for peer, times in goal.memory.items():
        against, wanted = f"{peer.name}, peak memory", f"at most {times}"
        if peer in figures.memory:
            our_bytes, their_bytes = figures.memory[peer]
            ratio = our_bytes / their_bytes
            yield Line(against, amount(their_bytes, "bytes"), f"{ratio:.2f} times it", wanted, ratio <= times)
        else:
            yield Line(against, "not measured", goal=wanted)
    for name, limit in goal.counts.items():
        count = figures.counts.get(name)
        shown, met = ("not measured", None) if count is None else (str(count), count <= limit)
        yield Line(metric(name).label, shown, goal=f"at most {limit}", met=met)


def render(everything: Sequence[Figures]) -> str:
    rows = [["op", "workload", "impl", "against", "", "ratio", "goal"]]
    for figures in everything:
        goal = figures.goal
        own = amount(statistics.median(figures.own), "seconds") if figures.own else ""
        about = [goal.workload.name, goal.workload.dtype, " + ".join(goal.aspects)]
        head = [goal.op, ", ".join(about), own + " wall" * bool(own and goal.metric == "wall_time")]
        for line in lines(figures):
            verdict = {True: "met", False: "MISSED", None: "unknown"}[line.met]
            rows.append(
                [*head, line.against, line.figure, line.ratio, line.goal and f"{line.goal}: {verdict}"]
            )
            head = ["", "", ""]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def exit_status(everything: Sequence[Figures]) -> int:
    """1 for a missed goal; 3 if one could not be judged, or there was none."""
    verdicts = {line.met for figures in everything for line in lines(figures) if line.goal}
    return 1 if False in verdicts else 0 if verdicts == {True} else 3
