"""history.json: what each comparison in a range said of each op."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from harness.common.errors import UsageError
from harness.model.finding import MIXED, Evidence, Finding
from harness.model.report import Report, Run
from harness.model.states import Kind, State, Status
from harness.report import store

SCHEMA = 1
TRAFFIC = "bytes moved"
_WRONG = (State.WRONG, State.RAISED, State.CRASHED, State.HUNG)


class Presence(StrEnum):
    """Whether a release has an op, and whether it could be checked."""

    CHECKED = "checked"
    ABSENT = "absent"
    NOT_CHECKED = "not-checked"


@dataclass(frozen=True)
class BugPlace:
    """Where in an op a bug shows."""

    aspect: str
    input_class: str

    def follows_from(self, other: "BugPlace") -> bool:
        """Whether it only adds factors to the other's class."""
        ours, theirs = (set(place.input_class.split(", ")) - {"ordinary"} for place in (self, other))
        return self.aspect == other.aspect and (theirs <= ours or MIXED in ours)


@dataclass(frozen=True)
class OpChange:
    """One op, from one release to the next."""

    old: Presence
    new: Presence
    old_bugs: list[BugPlace] = field(default_factory=list)
    new_bugs: list[BugPlace] = field(default_factory=list)
    refused: list[BugPlace] = field(default_factory=list)
    """Where both refuse, which is a bug that stays if an earlier release took the input."""
    unchanged: bool = False
    """It ran no changed code, so what holds for one release holds for the other."""
    costs: dict[str, float] = field(default_factory=dict)
    """New over old, by metric. A timing without a verdict counts as 1, so that noise does not add up."""
    cleared: list[BugPlace] | None = None
    """Where the old release was not right, and the new one is. The histories of 0.1.0 do not say."""


@dataclass(frozen=True)
class ReleasePair:
    old: str
    new: str
    ops: dict[str, OpChange]


@dataclass(frozen=True)
class History:
    schema: int
    package: str
    releases: list[str]
    run: Run
    named: bool
    """Whether the user chose the ops. A release that lacks one of them is then not clean."""
    steps: list[ReleasePair] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why a release could not be installed or imported."""

    @property
    def missing(self) -> list[str]:
        """Releases that are still to be compared with the one before them."""
        done = {step.new for step in self.steps}
        return [
            name
            for name in [each for each in self.releases if each not in self.skipped][1:]
            if name not in done
        ]


def step_of(report: Report, old: str, new: str, ops: Sequence[str]) -> ReleasePair:
    by_op = {op: [finding for finding in report.findings if finding.op == op] for op in ops}
    return ReleasePair(old, new, {op: _change(found, op in report.unchanged) for op, found in by_op.items()})


def _change(findings: list[Finding], unchanged: bool) -> OpChange:
    results = [finding for finding in findings if finding.kind in (Kind.NUMERICS, Kind.MEMORY)]
    ordinary = next((f for f in results if (f.aspect, f.input_class) == ("forward", "ordinary")), None)
    ordinary = ordinary or next((f for f in results if f.place), None)  # A script's run stands for itself.
    whole = ordinary is not None and all(f.expected_gap for f in results if f.status is Status.NOT_CHECKED)

    def presence(side: Evidence | None) -> Presence:
        state = side.state if side else State.RIGHT
        if state is State.UNSUPPORTED:
            return Presence.ABSENT
        if whole and state is not State.GAP:
            return Presence.CHECKED
        return Presence.NOT_CHECKED

    def places(chosen: list[Finding]) -> list[BugPlace]:
        return list(dict.fromkeys(BugPlace(finding.aspect, finding.input_class) for finding in chosen))

    # At the edge of a tolerance a release is `wrong` and the finding only `changed`, which is no bug.
    telling = [
        f
        for f in results
        if f.status is not Status.CHANGED or (f.new and f.new.state not in (State.RIGHT, State.WRONG))
    ]
    # Neither release returning is `not-checked` in a comparison, and a bug of each in a history.
    old = [f for f in telling if f.old and f.old.state in _WRONG]
    new = [
        f
        for f in telling
        if f.new and (f.new.state in _WRONG or (f.status, f.new.state) == (Status.REGRESSED, State.REFUSED))
    ]
    return OpChange(
        presence(ordinary.old if ordinary else None),
        presence(ordinary.new if ordinary else None),
        places(old),
        places(new),
        places(
            [f for f in results if f.status is Status.NOT_CHECKED and f.new and f.new.state is State.REFUSED]
        ),
        unchanged,
        _costs(findings),
        places(
            [
                f
                for f in results
                if f.old and f.new and f.old.state is not State.RIGHT and f.new.state is State.RIGHT
            ]
        ),
    )


def _costs(findings: list[Finding]) -> dict[str, float]:
    measured = [(f.status, f.measurement) for f in findings if f.measurement]
    costs = {}
    for metric in ("device_time", "time"):
        ratios = [
            m.ratio if s in (Status.REGRESSED, Status.IMPROVED) else 1
            for s, m in measured
            if m.metric == metric and m.ratio
        ]
        if ratios:
            costs[metric.replace("_", " ")] = statistics.geometric_mean(ratios)
    moved = [m for _, m in measured if m.metric in ("bytes_loaded", "bytes_stored")]
    old = math.fsum(m.old for m in moved)
    new = math.fsum(m.new for m in moved)
    return costs | ({TRAFFIC: new / old} if old and new else {})


def merged(shards: Sequence[History]) -> History:
    def identity(history: History) -> tuple[object, ...]:
        run = history.run
        return history.package, history.releases, run.seed, run.cases, run.checks, run.device, run.ops

    if any(identity(shard) != identity(shards[0]) for shard in shards):
        raise UsageError("These histories differ in their releases, ops, seed, cases, checks or device.")
    steps = {step.new: step for shard in shards for step in shard.steps}
    return dataclasses.replace(
        shards[0],
        run=dataclasses.replace(shards[0].run, shard=[]),
        steps=[steps[name] for name in shards[0].releases if name in steps],
        skipped={name: why for shard in shards for name, why in shard.skipped.items()},
    )


def to_json(history: History) -> str:
    return json.dumps(dataclasses.asdict(history), allow_nan=False) + "\n"


def load(path: Path) -> History:
    return store.load_as(History, SCHEMA, path)
