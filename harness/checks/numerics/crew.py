"""Hands a case to workers and waits for their outcomes, for as long as is reasonable."""

import dataclasses
import re
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass

from harness.cases.case import Case
from harness.cases.tensors import Tensors
from harness.checks.compiled import build, problem_of
from harness.checks.numerics.kept import Kept
from harness.worker.outcome import Outcome, Pass
from harness.worker.process import Worker, WorkerDied

# A hang is a wait of this many times the slowest call so far. A GPU's first call also compiles.
_PATIENCE = 30
_LEAST_WAIT = {"cpu": 20.0, "cuda": 60.0}
_FIRST_WAIT = {"cpu": 60.0, "cuda": 300.0}
_INSIDE_KERNEL = re.compile(r"KernelError: (?P<how>in (?P<kernel>\w+): .*)")
_ARCHITECTURE = 90


@dataclass(frozen=True)
class Question:
    case: Case
    inputs: Tensors
    upstream: Tensors | None
    poison: tuple[int, int] = (0, 0)
    """Which poison fills fresh memory, and which the guard bands."""


class Crew:
    """The workers (old and new, or one alone), and how long they have been taking."""

    def __init__(self, workers: Sequence[Worker], kept: Sequence[Kept | None] = ()) -> None:
        self.workers = workers
        self._kept = {worker: each for worker, each in zip(workers, kept, strict=False) if each}
        self._slowest: dict[str, float] = {}
        self._compiles: dict[tuple[Worker, str, str], bool] = {}
        self._cancelled = False

    def cancel(self) -> None:
        """From another thread: make the case in progress end now, without an outcome."""
        self._cancelled = True
        for worker in self.workers:
            worker.hang_up()

    def ask(self, workers: Sequence[Worker], question: Question, reuse: bool = False) -> list[Outcome]:
        """With `reuse`, an outcome that an earlier run kept will do for the old release."""
        key, old = (question.case, question.poison), self._kept.get(workers[0]) if len(workers) == 2 else None
        recalled = [found] if reuse and old and (found := old.recall(*key)) else []
        outcomes = self._run(workers[len(recalled) :], question)
        for worker, outcome in zip(workers[len(recalled) :], outcomes, strict=True):
            if reuse and worker in self._kept:
                self._kept[worker].keep(*key, outcome)
        for outcome in (outcomes := [*recalled, *outcomes]):
            if (state := outcome.forward.state) in ("gap", "unsupported", "refused"):
                outcome.backward.message = "refuses: " * (state == "refused") + outcome.forward.message
        return outcomes

    def _run(self, workers: Sequence[Worker], question: Question) -> list[Outcome]:
        """The workers run at once."""
        if self._cancelled:
            raise CancelledError
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.send("run", **{**vars(question), "case": question.case.to_json()})
        op, started, outcomes = question.case.op, time.monotonic(), list[Outcome]()
        for worker in workers:
            outcomes.append(self._outcome(worker, op))
            # The second one's time includes the wait for the first.
            if worker is workers[0] and not outcomes[0].died:
                self._slowest[op] = max(self._slowest.get(op, 0.0), time.monotonic() - started)
        if self._cancelled:
            raise CancelledError
        for worker, outcome in zip(workers, outcomes, strict=True):
            for half in (outcome.forward, outcome.backward):
                self._acquit(worker, question.case, half)
        return outcomes

    def _acquit(self, worker: Worker, case: Case, half: Pass) -> None:
        """An error inside a kernel that compiles for a GPU is the interpreter's, not the release's."""
        if half.state != "raised" or not (failed := _INSIDE_KERNEL.match(half.message)):
            return
        if (key := (worker, case.op, half.message)) not in self._compiles:
            compiler = worker.pool.worker(worker.release, compile_for=_ARCHITECTURE)
            kernel = build([compiler], case)[0].kernels.get(failed["kernel"])
            compiler.stop()
            self._compiles[key] = kernel is not None and not problem_of(kernel)
        if self._compiles[key]:
            half.state = "gap"
            half.message = f"Triton's interpreter fails {failed['how']}. The kernel compiles; run on a GPU"

    def _outcome(self, worker: Worker, op: str) -> Outcome:
        device = worker.pool.device
        wait = _FIRST_WAIT[device]
        if op in self._slowest:
            wait = max(_LEAST_WAIT[device], _PATIENCE * self._slowest[op])
        outcome, running = Outcome(), "forward"
        try:
            while "partial" in (reply := worker.receive(wait)):
                outcome, running = Outcome.from_message(reply["partial"]), "backward"
        except WorkerDied as death:
            reply = {"failed": (death.state, f"the process {death}")}
        if "failed" in reply:
            return dataclasses.replace(outcome, **{running: Pass(*reply["failed"])})  # type: ignore[arg-type]
        return Outcome.from_message(reply["outcome"])
