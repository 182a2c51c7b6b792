"""What the interpreter cannot see: whether each kernel still compiles and fits, and what it uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.cases.case import Case
from harness.checks.performance.findings import count_status, measured_finding
from harness.errors import BrokenRelease
from harness.report.model import Finding, Measurement, Status, finding_id
from harness.worker.process import Worker, WorkerDied

_WAIT = 600.0
RESOURCES = ("registers", "spills", "shared_memory")


@dataclass(frozen=True)
class Built:
    kernels: dict[str, dict[str, Any]]
    stopped: str = ""
    """Why the call may not have reached all of its kernels."""


def build(workers: Sequence[Worker], case: Case) -> list[Built]:
    broken = {}
    for worker in workers:
        try:
            worker.send("compile", case=case.to_json())
        except BrokenRelease as error:  # It takes the compiler's target for a GPU, and then finds none.
            broken[worker] = Built({}, str(error))
    return [broken.get(worker) or _reply(worker) for worker in workers]


def _reply(worker: Worker) -> Built:
    try:
        reply = worker.receive(_WAIT)
    except WorkerDied as death:
        return Built({"its kernels": {"error": f"the compiler {death}"}})
    return Built({}, reply["failed"][1]) if "failed" in reply else Built(**reply)


def problem_of(kernel: dict[str, Any]) -> str:
    return kernel.get("error") or kernel.get("unfit") or ""


def compare_compiled(
    workers: Sequence[Worker], case: Case, architecture: str, spill_threshold: float
) -> Iterator[Finding]:
    *before, built = build(workers, case)
    old, new = before[0].kernels if before else {}, built.kernels
    if built.stopped:
        place = (case.op, f"compiled for {architecture}", "its kernels")
        summary = f"not compiled for {architecture}: {built.stopped}"
        yield Finding(
            finding_id("numerics", *place), "numerics", *place, "not-checked", summary, expected_gap=True
        )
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
