"""Chooses the mutants of one release, by seed."""

import random
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutants import edits
from benchmarks.mutants.edits import Edit
from harness.cases import drawing
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.recording.ops import RecordedOp
from harness.search.seeds.drawn import DrawnSeeds
from harness.search.seeds.recorded import RecordedSeeds
from harness.suite.loading import Suites
from harness.targets.release import Release
from harness.trial.execute import WorkerGroup
from harness.trial.run import run_trial
from harness.worker.process import Pool

DECOYS = 5
PEER_CASES = 8
MOST_USERS = 6
"""A function that more ops run is left alone, since each edit of it costs a whole comparison."""

Ran = dict[str, set[str]]


@dataclass(frozen=True)
class Mutant:
    edit: Edit
    decoys: Sequence[Edit]
    """Harmless edits in code that the same ops run."""
    ops: Sequence[str]
    """All that run the edited function, the most direct first."""

    @property
    def is_fault(self) -> bool:
        return self.edit.kind in edits.FAULTS


def copy_of(release: Release, folder: Path, changes: Sequence[Edit] = ()) -> Path:
    top = release.module.split(".")[0]
    shutil.copytree(release.root / top, folder / top, ignore=shutil.ignore_patterns("__pycache__"))
    edits.apply(changes, folder)
    return folder


def ordinary_cases(suites: Suites, package: str, name: str) -> list[Case]:
    op = suites.ops[name]
    return [
        DrawnSeeds(suites, op, 0, 1).case(InputClass(form=form), args)
        for form in ["", *suites.package(package).forms(name)]
        for args in drawing.draw(op.cases, 0, 4 * PEER_CASES)[-PEER_CASES:]
    ]


def survey(release: Release, suites: Suites, pool: Pool, patterns: Sequence[str]) -> tuple[Ran, Ran]:
    """The functions that each op runs on ordinary inputs, and those that it runs in its own classes."""
    worker = pool.worker(release)
    group = WorkerGroup([worker])
    ran, rarely = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for op in suites.select([release.package], patterns):
        if isinstance(op, RecordedOp):
            seeds = RecordedSeeds(suites, op, 0, 1, group)
            cases = [seeds.case(InputClass(), args) for args in seeds.candidates(InputClass(), 1)]
        else:
            cases = ordinary_cases(suites, release.package, op.name)[::2]
        for case in cases:
            ran[op.name] |= run_trial(suites, group, case).ran
        for form in ["", *suites.package(release.package).forms(op.name)]:
            for kind, strategy in op.classes.items():
                args = drawing.draw(strategy, 0, 2)[-1]
                rarely[op.name] |= run_trial(
                    suites, group, DrawnSeeds(suites, op, 0, 1).case(InputClass(kind, form=form), args)
                ).ran
    worker.stop()
    return ran, rarely


def mutants(release: Release, ran: Ran, rarely: Ran, count: int, seed: int) -> Iterator[Mutant]:
    """Up to `count` of each kind, in as many different functions as there are."""
    users: dict[str, list[str]] = defaultdict(list)
    for op in sorted(ran, key=lambda op: (len(ran[op]), op)):
        for name in ran[op]:
            users[name].append(op)
    files = sorted({name.partition("::")[0] for name in users})
    functions = [f for file in files for f in edits.functions(release.root, file) if _place(f) in users]
    harmless = [edit for function in functions for edit in function.edits(edits.SAME_BITS)]
    functions = [function for function in functions if len(users[_place(function)]) <= MOST_USERS]
    for kind, rewrite in (edits.FAULTS | edits.OTHER_BITS | edits.SAME_BITS).items():
        chance = random.Random(f"{seed} {release.title} {kind}")
        by_function = [list(dict.fromkeys(function.edits({kind: rewrite}))) for function in functions]
        ranked = [
            (rank, chance.random(), edit)
            for found in by_function
            for rank, edit in enumerate(chance.sample(found, len(found)))
        ]
        for *_, edit in sorted(ranked, key=lambda each: each[:2])[: 1 if kind in edits.SAME_BITS else count]:
            ops, chosen = users[_place(edit)], [edit]
            pick = random.Random(f"{seed} {edit}")
            near = sorted(harmless, key=lambda each: (_place(each) not in ran[ops[0]], pick.random()))
            for decoy in near if kind in edits.FAULTS else ():
                if len(chosen) <= DECOYS and not any(decoy.touches(other) for other in chosen):
                    chosen.append(decoy)
            others = [op for op in sorted(rarely) if op not in ops and _place(edit) in rarely[op]]
            yield Mutant(edit, chosen[1:], [*ops, *others])


def _place(code: Edit | edits.Function) -> str:
    return f"{code.file}::{code.symbol}"
