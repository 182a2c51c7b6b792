"""Runs blksprs's cases with every guard on, and prints how many a second of processor time takes."""

import time

from benchmarks import plain
from harness.cases import drawing
from harness.cases.case import Case
from harness.cases.input_class import InputClass
from harness.cases.tensors import input_values
from harness.model.states import State
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target
from harness.worker.calls import run_case
from harness.worker.messages import RunRequest
from harness.worker.session import Session
from harness.worker.wire import Packed

CASES = 8
"""For each op."""


def seconds(session: Session, case: Case) -> float | None:
    """None for an error, which is quick and must not count as speed."""
    started = time.process_time()
    outcome = run_case(session, RunRequest(Packed(case), input_values(case), None))
    if {outcome.forward.state, outcome.backward.state} - {State.RETURNED, State.SKIPPED}:
        return None
    return time.process_time() - started


def main() -> None:
    suites = load_suites()
    release = install_target(parse_target("blksprs==1.10.2"), suites, Index())
    cases = [
        Case(op.name, args, InputClass(), op.dtypes[0], 0)
        for op in suites.select([release.package], [])
        for args in drawing.draw(op.cases, 0, 8 * CASES)[-CASES:]
    ]
    session = plain.imported(release)
    for case in cases:
        seconds(session, case)  # Imports, and each specialisation's IR.
    times = [taken for case in cases if (taken := seconds(session, case))]
    print(f"measured {len(times) / sum(times)} {len(times)}")


if __name__ == "__main__":
    main()
