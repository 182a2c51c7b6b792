"""Cases a second in the harness's interpreter, with all its guards, and in Triton's own without any.

    python -m benchmarks.interpreter_speed [--target blksprs==1.10.2] [--cases 8]

Both run the same cases, forward and backward, with the same autotune configuration. Triton's gets only the
repairs without which the kernels do not run. Exits with 1 if the harness is not 3 times as fast.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
import time

from benchmarks import plain
from harness.cases import search
from harness.cases.case import Case, InputClass
from harness.cases.tensors import input_values
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.release import Release
from harness.targets.spec import parse_target
from harness.worker.calls import run_case
from harness.worker.messages import RunRequest
from harness.worker.session import Session
from harness.worker.wire import Packed

TARGET = 3.0


def guarded(session: Session, case: Case) -> None:
    outcome = run_case(session, RunRequest(Packed(case), input_values(case), None))
    if {outcome.forward.state, outcome.backward.state} - {"returned", "skipped"}:
        raise RuntimeError("An error is quick, and must not count as speed.")


def seconds(release: Release, cases: list[Case], stock: bool) -> list[float | None]:
    """Processor time for each case, which other load on the machine moves less than the clock's."""
    session = plain.imported(release, stock)

    def timed(case: Case) -> float | None:
        started = time.process_time()
        try:
            (plain.call if stock else guarded)(session, case)
        except Exception:
            return None
        return time.process_time() - started

    for case in {case.op: case for case in cases}.values():
        timed(case)  # Imports, and each kernel's first rewriting.
    return [timed(case) for case in cases]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="blksprs==1.10.2")
    parser.add_argument("--cases", type=int, default=8, help="for each op")
    options = parser.parse_args()
    suites, spec = load_suites(), parse_target(options.target)
    release = install_target(spec, suites, Index())
    cases = [
        Case(op.name, args, InputClass(), op.dtypes[0], 0)
        for op in suites.select([release.package], [])
        for args in search.draw(op.cases, 0, 8 * options.cases)[-options.cases :]
    ]
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        both = [processes.submit(seconds, release, cases, stock).result() for stock in (True, False)]
    ran = [(stock, own) for stock, own in zip(*both, strict=True) if stock and own]
    stock, own = (len(ran) / sum(times) for times in zip(*ran, strict=True))
    print(f"{len(ran)} of {len(cases)} cases of {release.title} run in both interpreters")
    print(f"Triton's: {stock:.1f} a second; the harness's: {own:.1f} a second; {own / stock:.1f} times")
    return int(own / stock < TARGET)


if __name__ == "__main__":
    sys.exit(main())
