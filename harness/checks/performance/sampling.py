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
# Sampling goes on while the remaining rounds could settle an answer with this share of the noise seen so far.
# A loaded CPU may calm down. A GPU's noise lies between its processes, and stays.
_HOPE = {"cpu": 0.5, "cuda": 1.0}
_SAMPLE_SECONDS = 0.0005  # Long beside the clock's resolution, short beside a scheduler's time slice.
# A shorter call on a GPU is rehearsed before each sample, as the other workers leave the core's caches cold.
_SHORT_SECONDS = 0.001
# For one round: the fewest samples of each side, the most, and the seconds after which the fewest do.
_SAMPLES = {"time": (15, 200, 0.7), "wall_time": (8, 20, 0.2), "device_time": (6, 6, 0.0)}
_WAIT = 600.0  # A first call may compile and tune for minutes.


@dataclass
class Timed:
    """One aspect of one workload, and everything measured about it."""

    case: Case
    workload: str
    aspect: str
    thresholds: dict[str, float]
    clocks: set[str] = field(default_factory=lambda: set(_SAMPLES))
    """The timings that are wanted, where they apply. Counts are always taken."""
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
        self._caches: str | None = None

    def measure(self, everything: Sequence[Timed], progress: Callable[[str], None]) -> None:
        """Add rounds until every answer is clear."""
        most = MOST_ROUNDS[self.pool.device]
        self._watch_card(0)
        with tempfile.TemporaryDirectory() as caches:
            self._caches = caches if self.cold_start else None
            for number in range(1, most + 1):
                pending = [t for t in everything if not t.failure and (number == 1 or t.undecided)]
                if not pending or time.monotonic() > self.deadline:
                    break
                progress(f"timing: round {number}, {len(pending)} of {len(everything)} workloads still open")
                self.round(pending, restart=number > 1)
                # Every comparison, and every look at it, spends a share of the run's error rate.
                comparisons = sum(len(timed.rounds) for timed in everything)
                alpha = (1 - CONFIDENCE) / max(comparisons, 1) / (most - LEAST_ROUNDS + 1)
                for timed in pending:
                    _decide(timed, alpha, most, _HOPE[self.pool.device])

    def round(self, pending: Sequence[Timed], restart: bool = False) -> None:
        with self._fresh_workers(restart):
            # The profiler slows every later launch in its process, so wall times come first.
            for clock, stage in ((False, self._host_stage), (True, self._device_stage)):
                if self.pool.device == "cuda" and (
                    not clock or any("device_time" in t.undecided for t in pending)
                ):
                    with contextlib.suppress(_Failed):
                        self._ask_all("warm", clock=clock)
                for timed in pending:
                    self._attempt(stage, timed)
            if self.card and not self.ceilings:
                with contextlib.suppress(_Failed):
                    self.ceilings = self._ask(0, "ceilings")
            self._watch_card(len(SIDES))

    def _watch_card(self, own_processes: int) -> None:
        if self.card:
            self.notices += [n for n in card.disturbances(self.card, own_processes) if n not in self.notices]

    @contextlib.contextmanager
    def _fresh_workers(self, restart: bool) -> Iterator[None]:
        # One core for all three: whatever else runs there then slows each of them alike.
        core = (
            self._chance.choice(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else None
        )
        self._workers = [
            self.pool.worker(
                release,
                core=core,
                scatter=self._chance.randrange(1, 2**32),
                compile_cache=self._caches and os.path.join(self._caches, "new" if side == "new" else "old"),
            )
            for side, release in zip(SIDES, self.releases, strict=True)
        ]
        launchers = {self.pool.launcher(release) for release in self.releases}
        if len(launchers) > 1 and restart:  # A shared launcher's luck cancels out; that of two does not.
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
        self._workers[side].send(request, **arguments)
        return self._reply(side)

    def _ask_all(self, request: str, **arguments: Any) -> list[Any]:
        """For set-up only: nothing is measured while workers run at once."""
        for worker in self._workers:
            worker.send(request, **arguments)
        return [self._reply(side) for side in range(len(SIDES))]

    def _reply(self, side: int) -> Any:
        try:
            reply = self._workers[side].receive(_WAIT)
        except WorkerDied as death:
            reply = {"failed": (death.state, f"the process {death}")}
        if "failed" in reply:
            for worker in self._workers:  # They may hold memory, a running profiler or an unread reply.
                worker.stop()
            raise _Failed(SIDES[side], *reply["failed"])
        return reply

    def _attempt(self, stage: Callable[[Timed], None], timed: Timed) -> None:
        if timed.failure or time.monotonic() > self.deadline:
            return
        try:
            stage(timed)
            self._ask_all("unload")
        except _Failed as failed:
            timed.failure = failed.args

    def _load(self, timed: Timed, sides: Sequence[int] = ()) -> None:
        workload = {"case": timed.case.to_json(), "aspect": timed.aspect}
        # An autotuner measures too, so it must have the device to itself.
        if not sides and not any(profile["tunes"] for profile in timed.profiles):
            self._ask_all("load", **workload)
            return
        for side in sides or self._order():
            self._ask(side, "load", **workload)

    def _host_stage(self, timed: Timed) -> None:
        if not timed.profiles:
            self._load(timed, [0, 1])
            timed.profiles = [self._ask(side, "profile") for side in (0, 1)]
            if not any(profile["interpreted"] for profile in timed.profiles):
                on_device = any(profile["uses_device"] for profile in timed.profiles)
                timed.undecided = timed.clocks & ({"wall_time", "device_time"} if on_device else {"time"})
            if not timed.undecided - {"device_time"}:
                return
            self._load(timed, [2])
        elif timed.undecided - {"device_time"}:
            self._load(timed)
        else:
            return
        (metric,) = timed.undecided - {"device_time"}
        on_device = metric == "wall_time"

        def sample(side: int, loops: int, rehearse: bool = False) -> float:
            return self._ask(side, "wall", loops=loops, on_device=on_device, rehearse=rehearse)["seconds"]

        # Two calls to warm up, which also size the samples. A loop on the device would warm its cache.
        quickest = [min(sample(side, 1), sample(side, 1)) for side in range(len(SIDES))]
        timed.loops = timed.loops or (1 if on_device else math.ceil(_SAMPLE_SECONDS / max(*quickest, 1e-7)))
        rehearse = on_device and min(quickest) < _SHORT_SECONDS
        for side in () if on_device else range(len(SIDES)):
            sample(side, timed.loops)
        samples: list[list[float]] = [[] for _ in SIDES]
        precision = timed.thresholds[metric] / 3
        for side in self._interleaved(metric, lambda: Round(*samples).standard_error() < precision):
            samples[side].append(sample(side, timed.loops, rehearse))
        timed.rounds.setdefault(metric, []).append(Round(*samples))

    def _device_stage(self, timed: Timed) -> None:
        if "device_time" not in timed.undecided:
            return
        self._load(timed)
        self._ask_all("start_clock")
        self._ask_all("tick")  # To warm up.
        ticks = 0
        for side in self._interleaved("device_time", lambda: True):
            self._ask(side, "tick")
            ticks += side == 0
        calls = [reply["calls"][1:] for reply in self._ask_all("stop_clock")]
        if any(len(each) != ticks for each in calls):
            raise _Failed("old", "raised", "the profiler lost track of the GPU's kernels")
        for profile, each in zip(timed.profiles, calls, strict=False):
            profile["counts"]["launches"] = statistics.median_low(map(len, each))
        timed.rounds.setdefault("device_time", []).append(Round(*([sum(c) for c in each] for each in calls)))

    def _order(self) -> list[int]:
        return self._chance.sample(range(len(SIDES)), len(SIDES))

    def _interleaved(self, metric: str, precise: Callable[[], bool]) -> Iterator[int]:
        fewest, most, seconds = _SAMPLES[metric]
        end = time.monotonic() + seconds
        for taken in range(most):
            if taken >= fewest and (time.monotonic() > end or precise()):
                return
            yield from self._order()


def _decide(timed: Timed, alpha: float, most: int, hope: float) -> None:
    for metric in list(timed.undecided):
        if len(rounds := timed.rounds.get(metric, [])) < LEAST_ROUNDS:
            continue
        timed.estimates[metric] = estimate = paired(rounds, alpha)
        threshold, limit = timed.thresholds[metric], math.log1p(timed.thresholds[metric])
        # Give up if the remaining rounds could not settle it, or only whether a small gain counts.
        at_best = Estimate(estimate.centre, paired(rounds, alpha, as_if=most).half_width * hope)
        hopeless = at_best.half_width > limit and at_best.verdict(threshold) == "inconclusive"
        harmless = (
            -limit < estimate.centre < 0
            and estimate.half_width < limit < at_best.half_width - estimate.centre
        )
        if estimate.verdict(threshold) != "inconclusive" or hopeless or harmless:
            timed.undecided.remove(metric)
