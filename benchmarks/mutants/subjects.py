"""The packages that faults are planted in, and what drives each: its suite, or a recorded script."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.comparison.plan import make_plan
from harness.comparison.run import compare
from harness.project.programs import Programs
from harness.project.request import PinnedTarget, Request
from harness.report import store
from harness.worker.process import Pool

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Subject:
    target: str
    ops: Sequence[str] = ()
    script: Path | None = None
    """With one, only the recorded calls are checked, and none of a suite's ops."""


SUBJECTS = (
    Subject("blksprs==1.10.2"),
    Subject("liger-kernel==0.6.1", ["norms.*"]),
    Subject("liger-kernel==0.6.4", ["liger_kernel.*"], HERE.parent / "release_pairs/scripts/liger.py"),
    Subject("accelerated-scan==0.3.1", ["accelerated_scan.*"], HERE / "scripts/scan.py"),
    Subject("impl", ["blocksparse.*", "norms.*", "optim.*", "prefill.*"]),
)


def chosen(targets: Sequence[str], ops: Sequence[str]) -> list[Subject]:
    known = {subject.target: subject for subject in SUBJECTS}
    subjects = [known.get(target, Subject(target)) for target in targets or known]
    return [dataclasses.replace(subject, ops=ops or subject.ops) for subject in subjects]


def record(subject: Subject, pool: Pool, folder: Path) -> Path:
    """The file of the calls that its script makes."""
    request = Request(
        [PinnedTarget(subject.target), PinnedTarget(subject.target)],
        ops=subject.ops,
        checks=["numerics"],
        programs=Programs(scripts=[[str(subject.script)]]),
        out=folder,
    )
    return compare(make_plan(request), pool=pool).save().with_name(store.CALLS)
