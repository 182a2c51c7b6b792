"""The second step of a trial: the releases run the case, for as long as is reasonable."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Protocol

import msgspec
import torch

from harness.cases import modes
from harness.cases.case import Case
from harness.cases.tensors import Tensors
from harness.judge.reference_source import Evaluation, evaluation_of
from harness.model.states import State
from harness.trial.outcome_cache import OutcomeCache
from harness.worker.messages import ForwardRan, Ran, RunRequest
from harness.worker.outcome import Failure, Outcome, PassResult
from harness.worker.process import OutOfProcessorTime, Worker, WorkerFailed
from harness.worker.wire import Packed

# A hang is a wait of this many times the slowest call so far. A GPU's first call also compiles.
_PATIENCE = 30
_LEAST_WAIT = {"cpu": 20.0, "cuda": 60.0}
_TENSORS_IN_LEAST_WAIT = 500
"""Thousands of tensors take seconds, however small they are."""
_FIRST_WAIT = {"cpu": 60.0, "cuda": 300.0}
_COMPILING_SECONDS = 300.0
"""What a case under `torch.compile` gets on top of each limit and wait."""
_LIMIT_OVER_SEEDS = 3
_LIMIT_FOR_A_FUNCTION = 0.1
"""A case's limit of time grows with the op: by so many times its slowest ordinary case, and by so many
seconds for each function that this ran. A variation may compile them all, though that one found them cached.
"""
_LIMIT_ON_A_GPU = 5
"""Times the usual one. Waiting for a card that other workers share counts as processor time."""
_LAST_LOOK = 0.5
"""Enough to read an answer that is there already."""
MOST_HANGS = 2
_MOST_REMEMBERED = 500
_MOST_BYTES_REMEMBERED = 2**18
"""Requests in a side's history, and the inputs of one of them."""
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


class KeepsHanging(Exception):
    """The op has used up its waits, and is not run again."""


class OutOfTime(Exception):
    """The run's budget is spent."""


class Executor(Protocol):
    """Runs cases on the old and the new release, which are sides 0 and 1, or on one release alone."""

    @property
    def sides(self) -> Sequence[int]: ...

    @property
    def device(self) -> str: ...

    @property
    def architecture(self) -> str: ...

    def hangs(self, op: str) -> int: ...

    def history(self, side: int) -> Sequence[RunRequest]:
        """What this side has run since it was last restarted, as far as that is kept."""

    def restart(self) -> None:
        """Put both releases back in the state that follows their import."""

    def run(self, sides: Sequence[int], request: RunRequest, reuse: bool = False) -> list[Outcome]:
        """With `reuse`, an outcome that an earlier run cached will do for the old release."""


@dataclass(frozen=True)
class ReleaseSource:
    """A release in the place of an oracle."""

    executor: Executor
    side: int

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        return _WIDER.get(dtype, dtype)

    def evaluate(
        self, case: Case, inputs: Tensors, upstream: Tensors | None, draw: int = 0
    ) -> Evaluation | None:
        (outcome,) = self.executor.run([self.side], RunRequest(Packed(case), inputs, upstream, draw=draw))
        if outcome.forward.state is not State.RETURNED:
            return None
        return evaluation_of(outcome, case)


class WorkerGroup:
    """An `Executor` on worker processes."""

    def __init__(self, workers: Sequence[Worker], caches: Sequence[OutcomeCache | None] = ()) -> None:
        self.workers = workers
        self.sides = range(len(workers))
        self.device = workers[0].pool.device
        self.architecture = workers[0].pool.architecture
        self._caches = {side: cache for side, cache in enumerate(caches) if cache}
        self._slowest: dict[str, float] = {}
        self._allowances: dict[str, float] = {}
        self._hangs: Counter[str] = Counter()
        self._cancelled = False
        self._histories: list[deque[RunRequest]] = [deque(maxlen=_MOST_REMEMBERED) for _ in workers]

    def hangs(self, op: str) -> int:
        return self._hangs[op]

    def history(self, side: int) -> Sequence[RunRequest]:
        return list(self._histories[side])

    def restart(self) -> None:
        for worker, history in zip(self.workers, self._histories, strict=True):
            worker.stop()
            history.clear()

    def cancel(self) -> None:
        """From another thread: make the case in progress end now, without an outcome."""
        self._cancelled = True
        for worker in self.workers:
            worker.hang_up()

    def run(self, sides: Sequence[int], request: RunRequest, reuse: bool = False) -> list[Outcome]:
        case = request.case.case()
        outcomes: dict[int, Outcome] = {}
        if reuse and len(sides) == 2 and 0 in self._caches:
            cached = self._caches[0].load(request)
            if cached:
                outcomes[0] = cached
        to_run = [side for side in sides if side not in outcomes]
        workers = [self.workers[side] for side in to_run]
        if case.input_class.card:
            workers = [worker.on_card(case.input_class.card) for worker in workers]
        try:
            fresh = self._run(workers, request, case, has_old=to_run[0] == 0 and len(self.workers) == 2)
        except OutOfProcessorTime:
            for side, worker in zip(to_run, workers, strict=True):
                worker.stop()
                self._histories[side].clear()
            return [
                Outcome(PassResult.failed(Failure(State.GAP, "it took too long")), was_too_costly=True)
                for _ in sides
            ]
        for side, outcome in zip(to_run, fresh, strict=True):
            outcomes[side] = outcome
            is_small = sum(each.nbytes for each in request.inputs.values()) <= _MOST_BYTES_REMEMBERED
            if is_small and case.input_class.mode not in modes.STACKS and not outcome.died:
                self._histories[side].append(request)
            if reuse and side in self._caches:
                self._caches[side].store(request, outcome)
        return [outcomes[side] for side in sides]

    def _run(
        self, workers: Sequence[Worker], request: RunRequest, case: Case, has_old: bool
    ) -> list[Outcome]:
        """The workers run at once. Only the old release is held to a limit of time: in the new one alone,
        running past it would be a hang."""
        if self._cancelled:
            raise CancelledError
        if self._hangs[case.op] >= MOST_HANGS:
            raise KeepsHanging
        for worker in workers:
            worker.start()
        compiling = _COMPILING_SECONDS if case.input_class.mode == modes.COMPILED else 0.0
        limit = self._limit(case.op, request) + compiling if has_old else math.inf
        for worker in workers:
            worker.send(
                msgspec.structs.replace(request, most_seconds=limit if worker is workers[0] else math.inf)
            )
        started = time.monotonic()
        # On a loaded machine, the limit must still come before the wait ends.
        extra = 2 * limit if math.isfinite(limit) else compiling
        outcomes = [self._outcome(workers[0], self._wait(case.op, request) + extra, 0.0)]
        first_took = time.monotonic() - started
        # Only the first is timed: the second one's time includes the wait for it.
        if not (outcomes[0].died or compiling):
            self._slowest[case.op] = max(self._slowest.get(case.op, 0.0), first_took)
            if case.input_class.is_ordinary:
                allowance = _LIMIT_OVER_SEEDS * first_took + _LIMIT_FOR_A_FUNCTION * len(outcomes[0].ran)
                self._allowances[case.op] = max(self._allowances.get(case.op, 0.0), allowance)
        # While the first one hung, the other had the same time.
        waited = first_took if outcomes[0].hung else 0.0
        wait = self._wait(case.op, request) + compiling
        outcomes += [self._outcome(worker, wait, waited) for worker in workers[1:]]
        if self._cancelled:
            raise CancelledError
        self._hangs[case.op] += any(outcome.hung for outcome in outcomes)
        return outcomes

    def _limit(self, op: str, request: RunRequest) -> float:
        least = request.most_seconds * (_LIMIT_ON_A_GPU if self.device == "cuda" else 1)
        return least + self._allowances.get(op, 0.0)

    def _wait(self, op: str, request: RunRequest) -> float:
        if op not in self._slowest:
            return _FIRST_WAIT[self.device]
        least = _LEAST_WAIT[self.device] * max(len(request.inputs) / _TENSORS_IN_LEAST_WAIT, 1)
        return max(least, _PATIENCE * self._slowest[op])

    def _outcome(self, worker: Worker, wait: float, waited: float) -> Outcome:
        wait = max(wait - waited, _LAST_LOOK)
        forward = None
        try:
            reply = worker.next_message(wait)
            if isinstance(reply, ForwardRan):
                forward = reply.outcome
                reply = worker.next_message(wait)
        except OutOfProcessorTime:
            raise
        except WorkerFailed as failed:
            failure = failed.failure
            if failure.state is State.HUNG:
                failure = Failure(State.HUNG, f"the process did not answer within {wait + waited:.0f} s")
            if forward is None:
                return Outcome(forward=PassResult.failed(failure))
            forward.backward = PassResult.failed(failure)
            return forward
        assert isinstance(reply, Ran)
        return reply.outcome
