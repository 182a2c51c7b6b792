"""Sums up the search of one op as plain data: its findings, and what the later stages need to know."""

import dataclasses
from dataclasses import dataclass

from harness.cases.input_class import ORDINARY
from harness.changes.marks import Mark
from harness.judge.judgement import Topic
from harness.model.finding import NOT_REPLAYED, Finding, finding_id
from harness.model.states import Kind, State, Status
from harness.search.op_search import OpSearch
from harness.worker.wire import Packed


@dataclass(frozen=True)
class Basis:
    """What later stages need of the trial that a finding rests on."""

    topic: Topic
    ran: frozenset[str]
    upstream: dict[str, list[int]]
    hung: bool


@dataclass(frozen=True)
class OpResult:
    """What the search of one op came to."""

    op: str
    findings: tuple[Finding, ...]
    bases: dict[str, Basis]
    """By finding id, for those that have a case."""
    ran: frozenset[str]
    unvisited: int
    short_pass: bool
    largest: Packed | None
    emulated: bool
    kept_eager: bool
    flaky: bool
    is_absent: bool
    """Whether the binding says of every release that it lacks the op."""
    returned_nothing: bool
    hung: bool
    runs_changed_code: bool
    marks: frozenset[Mark]
    differing: Packed | None
    """A case that ran differently in the two releases."""
    changed_script_calls: bool
    """Whether any call that a script made of it gave other results."""
    excuse_of_script_calls: str
    engine_error: str


def summarise(search: OpSearch) -> OpResult:
    corpus = search.runner.corpus
    script_calls = search.runner.script_calls
    found = search.table.findings()
    findings = (
        [finding for finding, _ in found]
        + search.table.not_tried()
        + _never_visited(search)
        + _not_replayed(search)
    )
    return OpResult(
        search.op.name,
        tuple(_unless_it_never_returned(findings)),
        bases={
            finding.id: Basis(example.topic, example.trial.ran, example.trial.upstream, example.trial.hung)
            for finding, example in found
            if finding.case
        },
        ran=frozenset(corpus.ran),
        unvisited=len(search.unvisited),
        short_pass=search.impact is not None,
        largest=Packed(corpus.largest) if corpus.largest else None,
        emulated=corpus.emulated,
        kept_eager=corpus.kept_eager,
        flaky=search.table.flaky,
        is_absent=_is_absent(search),
        returned_nothing=corpus.returned_nothing and bool(search.table.cells),
        hung=search.runner.executor.hangs(search.op.name) > 0,
        runs_changed_code=search.runs_changed_code,
        marks=frozenset(corpus.marks),
        differing=Packed(corpus.differing) if corpus.differing else None,
        excuse_of_script_calls=script_calls.excuse if script_calls else "",
        engine_error=search.engine_error,
        changed_script_calls=bool(script_calls and script_calls.changed),
    )


def _is_absent(search: OpSearch) -> bool:
    results = [example.result for cell in search.table.cells.values() for example in cell.shown.values()]
    states = {side.state for result in results for side in result.sides}
    return states - {State.SKIPPED} == {State.UNSUPPORTED}


def _never_visited(search: OpSearch) -> list[Finding]:
    """Only for the op's own classes: the engine's may not even apply to it."""
    reason = "not run: the op hung twice" if search.runner.gave_up else "not run: the run ended first"
    begun = {input_class for input_class, _ in search.table.cells}
    own = ("", *search.op.classes, *search.op.refuses)
    findings = []
    for _, input_class in search.unvisited:
        if input_class not in begun and input_class.is_unvaried and input_class.kind in own:
            where = (search.op.name, "forward", input_class.name)
            findings.append(
                Finding(finding_id(Kind.NUMERICS, *where), Kind.NUMERICS, *where, Status.NOT_CHECKED, reason)
            )
    return findings


def _not_replayed(search: OpSearch) -> list[Finding]:
    if not search.seeds.problems:
        return []
    where = (search.op.name, NOT_REPLAYED, "as recorded")
    name = finding_id(Kind.NUMERICS, *where)
    return [
        Finding(name, Kind.NUMERICS, *where, Status.NOT_CHECKED, search.seeds.problems[0], expected_gap=True)
    ]


def _unless_it_never_returned(findings: list[Finding]) -> list[Finding]:
    """An op that never returned in any release was not checked, though each class alone has its excuse."""
    if any(finding.cases for finding in findings):
        return findings
    for finding in findings:
        if finding.id != finding_id(Kind.NUMERICS, finding.op, "forward", ORDINARY):
            continue
        is_absent = finding.new is None or finding.new.state in (State.GAP, State.UNSUPPORTED)
        if finding.status not in (Status.REGRESSED, Status.SAME) and not is_absent:
            return [dataclasses.replace(finding, status=Status.NOT_CHECKED, expected_gap=False)]
    return findings
