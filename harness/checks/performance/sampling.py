"""Paired measurement: fresh processes each round, all alive, one running at a time, in random order."""

import contextlib
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.cases.case import Case
from harness.checks.performance import card
from harness.checks.performance.statistics import CONFIDENCE, LEAST_ROUNDS, Estimate, Round, paired
from harness.targets.release import Release
from harness.worker.process import Pool, Worker, WorkerDied

SIDES = ("old", "new", "control")
MOST_ROUNDS = {"cpu": 12, "cuda": 6}
_SAMPLE_SECONDS = 0.0005  # Long beside the clock's resolution, short beside a scheduler's time slice.
_ROUND_SECONDS = 0.2
_SAMPLES = {"time": (8, 60), "wall_time": (8, 20), "device_time": (6, 10)}
_WAIT = 600.0  # A first call may compile and tune for minutes.


@dataclass
class Timed:
    """One aspect of one workload, and everything measured about it."""

    case: Case
    workload: str
    aspect: str
    thresholds: dict[str, float]
    profiles: list[dict[str, Any]] = field(default_factory=list)
    """What the old and the new release said about their first call."""
    rounds: dict[str, list[Round]] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)
    undecided: set[str] = field(default_factory=set)
    failure: tuple[str, str, str] | None = None
    """The side, the state and the message."""
    loops: int = 0


class _Failed(Exception):
    pass


class Sampler:
    def __init__(self, pool: Pool, old: Release, new: Release, seed: int, cold_start: bool = False) -> None:
        self.pool, self.releases, self.cold_start = pool, (old, new, old), cold_start
        self.deadline = math.inf
        self.card = ""
        """The GPU's UUID, to watch it for disturbances."""
        self.notices: list[str] = []
        self.ceilings: dict[str, float] = {}
        self._chance = random.Random(seed)
        self._workers: list[Worker] = []

    def measure(self, everything: Sequence[Timed], progress: Callable[[str], None]) -> None:
        most = MOST_ROUNDS[self.pool.device]
        self._watch_card(0)
        with tempfile.TemporaryDirectory() as caches:
            for number in range(1, most + 1):
                pending = [t for t in everything if not t.failure and (number == 1 or t.undecided)]
                if not pending or time.monotonic() > self.deadline:
                    break
                with self._fresh_workers(number, caches):
                    # The profiler slows every later launch in its process, so wall times come first.
                    for stage in (self._host_stage, self._device_stage):
                        for timed in pending:
                            progress(f"timing round {number}: {timed.case.op}")
                            self._attempt(stage, timed)
                    if self.card and not self.ceilings:
                        with contextlib.suppress(_Failed):
                            self.ceilings = self._ask(0, "ceilings")
                    self._watch_card(len(SIDES))
                # Every comparison, and every look at it, spends a share of the run's error rate.
                comparisons = sum(len(timed.rounds) for timed in everything)
                alpha = (1 - CONFIDENCE) / max(comparisons, 1) / (most - LEAST_ROUNDS + 1)
                for timed in pending:
                    _decide(timed, alpha, most)

    def _watch_card(self, own_processes: int) -> None:
        if self.card:
            self.notices += [n for n in card.disturbances(self.card, own_processes) if n not in self.notices]

    @contextlib.contextmanager
    def _fresh_workers(self, number: int, caches: str) -> Iterator[None]:
        # One core for all three: whatever else runs there then slows each of them alike.
        core = (
            self._chance.choice(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else None
        )
        self._workers = [
            self.pool.worker(
                release,
                core=core,
                scatter=self._chance.randrange(1, 2**32),
                compile_cache=os.path.join(caches, "new" if side == "new" else "old")
                if self.cold_start
                else None,
            )
            for side, release in zip(SIDES, self.releases, strict=True)
        ]
        launchers = {worker.launcher for worker in self._workers}
        if len(launchers) > 1 and number > 1:  # A shared launcher's luck cancels out; that of two does not.
            for launcher in launchers:
                launcher.restart()
        try:
            for worker in self._workers:
                worker.start()
            for worker in self._workers:
                worker.ready()
            yield
        finally:
            for worker in self._workers:
                worker.stop()

    def _ask(self, side: int, request: str, **arguments: Any) -> Any:
        try:
            reply = self._workers[side].ask(request, _WAIT, **arguments)
        except WorkerDied as death:
            raise _Failed(SIDES[side], death.state, f"the process {death}") from None
        if "failed" in reply:
            raise _Failed(SIDES[side], *reply["failed"])
        return reply

    def _attempt(self, stage: Callable[[Timed], None], timed: Timed) -> None:
        if timed.failure or time.monotonic() > self.deadline:
            return
        try:
            stage(timed)
            for side in range(len(SIDES)):
                self._ask(side, "unload")
        except _Failed as failed:
            timed.failure = failed.args
            for worker in self._workers:  # They may hold memory or a running profiler.
                worker.stop()

    def _load(self, timed: Timed, sides: Sequence[int]) -> None:
        for side in sides:
            self._ask(side, "load", case=timed.case.to_json(), aspect=timed.aspect)

    def _host_stage(self, timed: Timed) -> None:
        if not timed.profiles:
            self._load(timed, [0, 1])
            timed.profiles = [self._ask(side, "profile") for side in (0, 1)]
            if any(profile["interpreted"] for profile in timed.profiles):
                return
            on_device = any(profile["uses_device"] for profile in timed.profiles)
            timed.undecided = {"wall_time", "device_time"} if on_device else {"time"}
            self._load(timed, [2])
        elif timed.undecided - {"device_time"}:
            self._load(timed, self._order())
        else:
            return
        (metric,) = timed.undecided - {"device_time"}
        on_device = metric == "wall_time"

        def sample(side: int, loops: int) -> float:
            return self._ask(side, "wall", loops=loops, on_device=on_device)["seconds"]

        # Two calls to warm up, which also size the samples. A loop on the device would warm its cache.
        quickest = [min(sample(side, 1), sample(side, 1)) for side in range(len(SIDES))]
        timed.loops = timed.loops or (1 if on_device else math.ceil(_SAMPLE_SECONDS / max(*quickest, 1e-7)))
        for side in range(len(SIDES)):
            sample(side, timed.loops)
        samples: list[list[float]] = [[] for _ in SIDES]
        for side in self._interleaved(metric):
            samples[side].append(sample(side, timed.loops))
        timed.rounds.setdefault(metric, []).append(Round(*samples))

    def _device_stage(self, timed: Timed) -> None:
        if "device_time" not in timed.undecided:
            return
        self._load(timed, self._order())
        for side in range(len(SIDES)):
            self._ask(side, "start_clock")
            self._ask(side, "tick")  # To warm up.
        ticks = 0
        for side in self._interleaved("device_time"):
            self._ask(side, "tick")
            ticks += side == 0
        calls = [self._ask(side, "stop_clock")["calls"][1:] for side in range(len(SIDES))]
        if any(len(each) != ticks for each in calls):
            raise _Failed("old", "raised", "the profiler lost track of the GPU's kernels")
        for profile, each in zip(timed.profiles, calls, strict=False):
            profile["counts"]["launches"] = statistics.median_low(map(len, each))
        timed.rounds.setdefault("device_time", []).append(Round(*([sum(c) for c in each] for each in calls)))

    def _order(self) -> list[int]:
        return self._chance.sample(range(len(SIDES)), len(SIDES))

    def _interleaved(self, metric: str) -> Iterator[int]:
        (fewest, most), end = _SAMPLES[metric], time.monotonic() + _ROUND_SECONDS
        for taken in range(most):
            if taken >= fewest and time.monotonic() > end:
                return
            yield from self._order()


def _decide(timed: Timed, alpha: float, most: int) -> None:
    for metric in list(timed.undecided):
        if len(rounds := timed.rounds.get(metric, [])) < LEAST_ROUNDS:
            continue
        timed.estimates[metric] = estimate = paired(rounds, alpha)
        # Give up early only if the remaining rounds could not settle it even at a third of the noise.
        at_best = Estimate(estimate.centre, paired(rounds, alpha, as_if=most).half_width / 3)
        threshold = timed.thresholds[metric]
        hopeless = at_best.half_width > math.log1p(threshold) and at_best.verdict(threshold) == "inconclusive"
        if estimate.verdict(threshold) != "inconclusive" or hopeless:
            timed.undecided.remove(metric)
