"""What the interpreter cannot see: whether each kernel still compiles and fits, and what it uses."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.cases.case import Case
from harness.checks.performance.findings import count_status, measured_finding
from harness.report.model import Finding, Measurement, Status, finding_id
from harness.worker.process import Worker, WorkerDied

_WAIT = 600.0
RESOURCES = ("registers", "spills", "shared_memory")


def kernels(workers: Sequence[Worker], case: Case) -> list[dict[str, dict[str, Any]]]:
    for worker in workers:
        worker.send("compile", case=case.to_json())
    found = []
    for worker in workers:
        try:
            found.append(worker.receive(_WAIT).get("kernels", {}))
        except WorkerDied as death:
            found.append({"its kernels": {"error": f"the compiler {death}"}})
    return found


def problem_of(kernel: dict[str, Any]) -> str:
    return kernel.get("error") or kernel.get("unfit") or ""


def compare_compiled(
    workers: Sequence[Worker], case: Case, architecture: str, spill_threshold: float
) -> Iterator[Finding]:
    *before, new = kernels(workers, case)
    old = before[0] if before else {}
    was_broken = any(map(problem_of, old.values()))
    for name, now in new.items():
        where = (case.op, f"compiled for {architecture}", name)
        if problem := problem_of(now):
            status: Status = "pre-existing" if was_broken else "regressed"
            yield Finding(finding_id("numerics", *where), "numerics", *where, status, problem)
        elif not before:
            yield Finding(finding_id("numerics", *where), "numerics", *where, "same", "it compiles and fits")
        for resource in (each for each in RESOURCES if each in now and each in old.get(name, {})):
            was, after = old[name][resource], now[resource]
            # More registers or shared memory can be a gain as well as a loss. More spills cannot.
            threshold = spill_threshold if resource == "spills" else None
            status = "same" if was == after else "inconclusive"
            status = status if threshold is None else count_status(was, after, threshold)
            yield measured_finding(*where, status, Measurement(resource, was, after, threshold))
