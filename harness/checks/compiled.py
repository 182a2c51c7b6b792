"""What the CPU device does not show: whether each kernel compiles to machine code, and what that uses."""

from collections.abc import Iterator, Sequence

from harness.cases.case import Case
from harness.checks.performance.findings import count_status, measured_finding
from harness.model.finding import Finding, Measurement, finding_id
from harness.model.states import Kind, State, Status
from harness.worker.messages import Compile, Compiled, KernelBuild
from harness.worker.process import Worker, WorkerFailed
from harness.worker.wire import Packed

_WAIT = 600.0
_ALL_KERNELS = "its kernels"


def build(workers: Sequence[Worker], case: Case, only: list[str] | None = None) -> list[Compiled]:
    """The workers compile at once."""
    for worker in workers:
        worker.send(Compile(Packed(case), only))
    return [_reply(worker) for worker in workers]


def _build_what_changed(workers: Sequence[Worker], case: Case) -> list[Compiled]:
    """The same source, specialised in the same way for the same compiler, gives the same machine code."""
    old, new = launched = build(workers, case, only=[])
    changed = [
        name
        for name, kernel in new.kernels.items()
        if not kernel.digest or kernel.digest != old.kernels.get(name, KernelBuild()).digest
    ]
    # An old kernel that is gone may have been the one that did not compile.
    return build(workers, case, [*changed, *old.kernels.keys() - new.kernels.keys()]) if changed else launched


def _reply(worker: Worker) -> Compiled:
    try:
        return worker.receive(Compiled, _WAIT)
    except WorkerFailed as failed:
        if failed.failure.state in (State.CRASHED, State.HUNG):
            return Compiled({_ALL_KERNELS: KernelBuild(problem=f"while compiling, {failed}")})
        return Compiled({}, str(failed))


def compare_compiled(
    workers: Sequence[Worker], case: Case, architecture: str, spill_threshold: float, every_kernel: bool
) -> Iterator[Finding]:
    alone = len(workers) == 1
    builds = build(workers, case) if alone or every_kernel else _build_what_changed(workers, case)
    old = {} if alone else builds[0].kernels
    aspect = f"compiled for {architecture}"

    def finding(kernel: str, status: Status, summary: str) -> Finding:
        name = finding_id(Kind.NUMERICS, case.op, aspect, kernel)
        gap = status is Status.NOT_CHECKED
        return Finding(name, Kind.NUMERICS, case.op, aspect, kernel, status, summary, expected_gap=gap)

    if builds[-1].stopped:
        yield finding(_ALL_KERNELS, Status.NOT_CHECKED, f"not {aspect}: {builds[-1].stopped}")
    was_broken = any(kernel.problem for kernel in old.values())
    for name, new in builds[-1].kernels.items():
        if new.problem:
            yield finding(name, Status.PRE_EXISTING if was_broken else Status.REGRESSED, new.problem)
        elif alone:
            yield finding(name, Status.SAME, "it compiles and fits")
        for resource, before in old.get(name, KernelBuild()).resources.items():
            if resource in new.resources:
                status, measured = _judge(resource, before, new.resources[resource], spill_threshold)
                yield measured_finding(case.op, aspect, name, status, measured)


def _judge(resource: str, old: int, new: int, spill_threshold: float) -> tuple[Status, Measurement]:
    """More registers or shared memory can be a gain as well as a loss. More spills cannot."""
    if resource == "spills":
        return count_status(old, new, spill_threshold), Measurement(resource, old, new, spill_threshold)
    return Status.SAME if old == new else Status.INCONCLUSIVE, Measurement(resource, old, new)
