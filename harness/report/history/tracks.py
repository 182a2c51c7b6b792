"""From the steps between releases to each op's state in each release."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from harness.model.finding import MIXED
from harness.report.formatting import counted, listed, where
from harness.report.history.record import BugPlace, History, Presence

_NOTICEABLE = 1.02


@dataclass
class OpInRelease:
    """One op in one release."""

    presence: Presence = Presence.NOT_CHECKED
    bugs: set[BugPlace] = field(default_factory=set)
    undated: set[BugPlace] = field(default_factory=set)
    """Those of its bugs that no comparison saw come. Some classes are tried only where their code changed."""
    untried: set[BugPlace] = field(default_factory=set)
    """Those that it inherits, because no comparison has come back to their class."""
    came: bool = False
    went: bool = False
    step: float = 1.0
    """Its cost over that of the release before."""
    cost: float | None = None
    """Its cost over that of the first release that has it."""

    @property
    def moved(self) -> int:
        return (self.step > _NOTICEABLE) - (self.step < 1 / _NOTICEABLE)

    @property
    def dated(self) -> set[BugPlace]:
        return self.bugs - self.undated


@dataclass(frozen=True)
class Track:
    op: str
    cells: dict[str, OpInRelease]
    metric: str

    @property
    def cost(self) -> float | None:
        return next((cell.cost for cell in reversed(self.cells.values()) if cell.cost), None)

    @property
    def is_absent(self) -> bool:
        return {cell.presence for cell in self.cells.values()} - {Presence.NOT_CHECKED} == {Presence.ABSENT}

    def bugs(self, most: int) -> list[str]:
        """Each stretch of releases that have a bug, in words."""
        names = [
            name
            for name, cell in self.cells.items()
            if cell.presence is not Presence.NOT_CHECKED or cell.bugs
        ]
        stretches: dict[tuple[int, int, str, str], list[str]] = defaultdict(list)
        for place in sorted({place for cell in self.cells.values() for place in cell.bugs}, key=str):
            wrong = [place in self.cells[name].bugs for name in names]
            for is_wrong, run in itertools.groupby(range(len(names)), wrong.__getitem__):
                if is_wrong:
                    indices = list(run)
                    first = indices[0]
                    end = indices[-1] + 1
                    span = self._span(place, names, first, end)
                    stretches[first, end, place.aspect, span].append(place.input_class)
        return [
            f"{span}: {aspect}, {where(classes, most)}"
            for (_, _, aspect, span), classes in sorted(stretches.items())
        ]

    def _span(self, place: BugPlace, names: list[str], first: int, end: int) -> str:
        span = f"from {names[first]}" if first else "from the start"
        if place in self.cells[names[first]].undated:
            span += " or earlier"
        if end < len(names):
            return f"{span}, gone in {names[end]}"
        seen = [name for name in names[first:end] if place not in self.cells[name].untried]
        if seen and seen[-1] != names[-1]:
            return f"{span}, not tried since {seen[-1]}"
        return span


def tracks(history: History) -> list[Track]:
    every = (_track(history, op) for op in history.run.ops)
    # An op that none of the releases has is left out, unless it was asked for.
    return [track for track in every if history.named or not track.is_absent]


def _track(history: History, op: str) -> Track:
    cells = defaultdict[str, OpInRelease](OpInRelease, {name: OpInRelease() for name in history.releases})
    changes = [(cells[step.old], cells[step.new], step.ops[op]) for step in history.steps if op in step.ops]
    for old, new, change in changes:
        old.presence = old.presence if old.presence is not Presence.NOT_CHECKED else change.old
        new.presence = change.new
        old.bugs |= set(change.old_bugs)
        kept = old.bugs if change.unchanged else old.bugs & set(change.refused)
        if change.unchanged:
            new.untried = old.untried
        elif change.cleared is not None:
            new.untried = _beyond(old.bugs, [*change.old_bugs, *change.refused, *change.cleared])
            kept |= new.untried
        new.bugs |= set(change.new_bugs) | kept if change.new is not Presence.ABSENT else set()
    for old, new, change in reversed(changes):
        old.bugs |= new.bugs if change.unchanged else set()
    for cell in cells.values():  # Which mixtures come up is luck, and they add nothing to a plainer class.
        mixtures = {place for place in cell.bugs if ", " in place.input_class or place.input_class == MIXED}
        cell.bugs -= {m for m in mixtures if any(m.follows_from(other) for other in cell.bugs - {m})}
    measured = Counter(metric for _, _, change in changes for metric in change.costs)
    metric = max(measured, key=lambda name: (measured[name], name != "time"), default="")
    for old, new, change in changes:
        new.undated = old.undated & new.bugs
        if old.presence is Presence.CHECKED:
            new.undated |= _beyond(new.bugs, [*old.bugs, *change.new_bugs])
        new.came = bool(_beyond(new.dated, old.bugs))
        new.went = bool(_beyond(old.bugs, new.bugs)) and new.presence is Presence.CHECKED
        # Nothing relates the costs on the two sides of an unmeasured step, so the line starts again.
        if metric in change.costs or (metric and change.unchanged):
            old.cost = old.cost or 1.0
            new.step = change.costs.get(metric, 1.0)
            new.cost = old.cost * new.step
    return Track(op, dict(cells), metric)


def _beyond(bugs: set[BugPlace], others: Collection[BugPlace]) -> set[BugPlace]:
    """The bugs that the others do not account for."""
    return {place for place in bugs if not any(place.follows_from(other) for other in others)}


def headline(history: History) -> str:
    device = f" on {history.run.device_name}" if history.run.device_name else ""
    sizes = f"{counted(len(history.releases), 'release')}, {counted(len(history.run.ops), 'op')}"
    return f"{history.package} {' to '.join(history.releases[:1] + history.releases[-1:])}{device}: {sizes}"


def conclusion(history: History, found: list[Track]) -> str:
    if history.run.shard:
        return "This is one shard. `harness merge` joins them."
    if history.missing or not history.steps:
        return (
            f"Incomplete: {listed(history.missing, 4) or 'every release'} could not be compared, or not yet."
        )
    which = listed((track.op for track in found), 4) if history.named else "every op that it has"
    checked = []
    for name in history.releases:
        cells = [
            track.cells[name]
            for track in found
            if history.named or track.cells[name].presence is not Presence.ABSENT
        ]
        if cells and all(cell.presence is Presence.CHECKED for cell in cells):
            checked.append(name)
    if not checked:
        return f"No release could be checked for {which}."

    def wrong_ops(name: str) -> list[str]:
        return [track.op for track in found if track.cells[name].bugs]

    def is_worse(name: str, than: str) -> bool:
        if wrong_ops(name) and not wrong_ops(than):
            return True
        return any(_beyond(track.cells[name].dated, track.cells[than].bugs) for track in found)

    # A trade of one bug for another is the reader's to make, so only a release that loses nothing is named.
    best = checked[0]
    for name in checked[1:]:
        if not is_worse(name, best):
            best = name
    if not wrong_ops(best):
        return f"The newest release that is clean for {which} is {best}."
    return (
        f"No release is clean for {which}. The newest that is no worse than an earlier one is {best} "
        f"(wrong: {listed(wrong_ops(best), 4)})."
    )
