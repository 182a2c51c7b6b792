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

from harness.cases.case import Case
from harness.checks.performance import gpu
from harness.checks.performance.selection import Survey
from harness.checks.performance.statistics import CONFIDENCE, LEAST_ROUNDS, Estimate, Round, paired
from harness.model.states import State, Status
from harness.targets.release import Release
from harness.worker import messages
from harness.worker.outcome import Failure
from harness.worker.process import Pool, Reply, Worker, WorkerFailed
from harness.worker.wire import Packed

SIDES = ("old", "new", "control")
MOST_ROUNDS = {"cpu": 12, "cuda": 6}
# Sampling goes on while the remaining rounds could settle an answer with this share of the noise seen so far.
# A loaded CPU may calm down. A GPU's noise lies between its processes, and stays.
_NOISE_TO_HOPE_FOR = {"cpu": 0.5, "cuda": 1.0}
_SAMPLE_SECONDS = 0.0005  # Long beside the clock's resolution, short beside a scheduler's time slice.
# A shorter call on a GPU is warmed up before each sample, as the other workers leave the core's caches cold.
_SHORT_SECONDS = 0.001
# For one round: the fewest samples of each side, the most, and the seconds after which the fewest do.
_SAMPLES = {"time": (15, 200, 0.7), "wall_time": (8, 20, 0.2), "device_time": (6, 6, 0.0)}
# A smaller rise in host time does not count, however short the call. It is about one Triton launch.
_HOST_FLOOR_SECONDS = 20e-6
_SURVEY_SAMPLES = 7
_WAIT = 600.0  # A first call may compile and tune for minutes.


@dataclass(frozen=True)
class SideFailure:
    side: str
    failure: Failure


@dataclass
class Benchmark:
    """One aspect of one workload, and everything measured about it."""

    case: Case
    workload: str
    aspect: str
    thresholds: dict[str, float]
    clocks: set[str] = field(default_factory=lambda: set(_SAMPLES))
    """The timings that are wanted, where they apply. Counts are always taken."""
    profiles: list[messages.WorkloadFacts] = field(default_factory=list)
    """What the old and the new release said about their first call."""
    rounds: dict[str, list[Round]] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)
    undecided: set[str] = field(default_factory=set)
    compares_launches: bool = False
    """Whether device time need not be sampled further if both releases ask the same of the GPU."""
    same_launches: bool = False
    failed: SideFailure | None = None
    loops: int = 0
    survey: Survey | None = None
    left_out: str = ""
    """Why it is not timed, if its survey showed no need."""

    def threshold(self, metric: str) -> float:
        """The relative change in a timing that counts. For a short call, host time's floor raises it."""
        relative = self.thresholds[metric]
        # A clear gain fails no gate, so it is reported however small it is.
        if metric == "device_time" or self.estimates[metric].verdict(relative) is Status.IMPROVED:
            return relative
        before = statistics.median(sample for each in self.rounds[metric] for sample in each.old)
        return max(relative, _HOST_FLOOR_SECONDS / max(before, 1e-9))


class _Failed(Exception):
    def __init__(self, side: str, failure: Failure) -> None:
        self.failed = SideFailure(side, failure)


class Sampler:
    def __init__(self, pool: Pool, old: Release, new: Release, seed: int, cold_start: bool = False) -> None:
        self.pool = pool
        self.releases = (old, new, old)
        self.cold_start = cold_start
        self.deadline = math.inf
        self.gpu = ""
        """The GPU's UUID, to watch it for disturbances."""
        self.notices: list[str] = []
        self.ceilings: dict[str, float] = {}
        self._chance = random.Random(seed)
        self._workers: list[Worker] = []
        self._compile_caches = ""
        self._hung: dict[str, SideFailure] = {}
        """By op. Its other workloads would most likely wait as long."""

    def measure(self, benchmarks: Sequence[Benchmark], progress: Callable[[str], None]) -> None:
        """Add rounds until every answer is clear."""
        most = MOST_ROUNDS[self.pool.device]
        self._watch_gpu(0)
        with tempfile.TemporaryDirectory() as caches:
            if self.cold_start:
                self._compile_caches = caches
            for number in range(1, most + 1):
                wanted = (each for each in benchmarks if not (each.failed or each.left_out))
                pending = [each for each in wanted if number == 1 or each.undecided]
                if not pending or time.monotonic() > self.deadline:
                    break
                left = f"{len(pending)} of {len(benchmarks)} workloads still open"
                progress(f"timing: round {number} of at most {most}, {left}")
                self.round(pending, restart=number > 1)
                comparisons = sum(len(each.rounds) - each.same_launches for each in benchmarks)
                for benchmark in pending:
                    _decide(benchmark, max(comparisons, 1), most, _NOISE_TO_HOPE_FOR[self.pool.device])

    def survey(self, benchmarks: Sequence[Benchmark], progress: Callable[[str], None]) -> None:
        """Load each workload once, for its counts and for what decides whether it is worth timing."""
        with self._fresh_workers(restart=False, sides=2):
            self._start_cuda(profiler=True)
            for number, benchmark in enumerate(benchmarks, 1):
                progress(f"timing: a first look at workload {number} of {len(benchmarks)}")
                self._attempt(self._survey, benchmark)

    def _survey(self, benchmark: Benchmark) -> None:
        self._profile(benchmark)
        old, new = benchmark.profiles
        metric = "wall_time" if "wall_time" in benchmark.undecided else "time"
        request = messages.TimeWall(1, on_device=metric == "wall_time", warm_up=True)
        quickest = [math.inf, math.inf]
        for _ in range(_SURVEY_SAMPLES):
            for side in self._order():
                quickest[side] = min(quickest[side], self._ask(side, request, messages.Seconds).seconds)
        digests = self._digests() if request.on_device else [""]
        benchmark.survey = Survey(
            ran=(frozenset(old.ran), frozenset(new.ran)),
            marks=frozenset(new.marks),
            same_launches=digests[0] == digests[1] if all(digests) else None,
            seconds=(quickest[0], quickest[1]),
            least_change=max(benchmark.thresholds[metric] * quickest[0], _HOST_FLOOR_SECONDS),
        )

    def round(self, pending: Sequence[Benchmark], restart: bool = False) -> None:
        with self._fresh_workers(restart):
            # The profiler slows every later launch in its process, so wall times come first.
            self._start_cuda(profiler=False)
            for benchmark in pending:
                self._attempt(self._sample_host, benchmark)
            if any("device_time" in benchmark.undecided for benchmark in pending):
                self._start_cuda(profiler=True)
            for benchmark in pending:
                self._attempt(self._sample_device, benchmark)
            if self.gpu and not self.ceilings:
                with contextlib.suppress(_Failed):
                    self.ceilings = self._ask(0, messages.MeasureCeilings(), messages.Ceilings).rates
            self._watch_gpu(len(SIDES))

    def _start_cuda(self, profiler: bool) -> None:
        if self.pool.device == "cuda":
            with contextlib.suppress(_Failed):
                self._ask_all(messages.StartCuda(profiler), messages.Done)

    def _watch_gpu(self, own_processes: int) -> None:
        if self.gpu:
            seen = gpu.disturbances(self.gpu, own_processes)
            self.notices += [notice for notice in seen if notice not in self.notices]

    @contextlib.contextmanager
    def _fresh_workers(self, restart: bool, sides: int = len(SIDES)) -> Iterator[None]:
        # One core for all three: whatever else runs there then slows each of them alike.
        core = None
        if hasattr(os, "sched_getaffinity"):
            core = self._chance.choice(sorted(os.sched_getaffinity(0)))
        self._workers = []
        for cache_name, release in zip(("old", "new", "old")[:sides], self.releases, strict=False):
            options = messages.WorkerOptions(
                core=core,
                heap_seed=self._chance.randrange(1, 2**32),
                compile_cache=self._compile_caches and os.path.join(self._compile_caches, cache_name),
            )
            self._workers.append(self.pool.worker(release, options))
        launchers = {self.pool.launcher(release) for release in self.releases}
        if len(launchers) > 1 and restart:  # A shared launcher's luck cancels out; that of two does not.
            for launcher in launchers:
                launcher.restart()
        try:
            # A process inherits its parent's heap as it is at that moment, so no side may always come first.
            for side in self._order():
                self._workers[side].start()
            for worker in self._workers:
                worker.ready()
            yield
        finally:
            for worker in self._workers:
                worker.stop()

    def _ask(self, side: int, request: messages.Request, kind: type[Reply]) -> Reply:
        self._workers[side].send(request)
        return self._reply(side, kind)

    def _ask_all(self, request: messages.Request, kind: type[Reply]) -> list[Reply]:
        """For set-up only: nothing is measured while workers run at once."""
        for worker in self._workers:
            worker.send(request)
        return [self._reply(side, kind) for side in range(len(self._workers))]

    def _reply(self, side: int, kind: type[Reply]) -> Reply:
        try:
            return self._workers[side].receive(kind, _WAIT)
        except WorkerFailed as failed:
            for worker in self._workers:  # They may hold memory, a running profiler or an unread reply.
                worker.stop()
            raise _Failed(SIDES[side], failed.failure) from None

    def _attempt(self, sample: Callable[[Benchmark], None], benchmark: Benchmark) -> None:
        is_open = not benchmark.profiles or benchmark.undecided
        if is_open and not benchmark.failed:
            benchmark.failed = self._hung.get(benchmark.case.op)
        if benchmark.failed or not is_open or time.monotonic() > self.deadline:
            return
        try:
            sample(benchmark)
            self._ask_all(messages.Unload(), messages.Done)
        except _Failed as error:
            benchmark.failed = error.failed
            if error.failed.failure.state is State.HUNG:
                self._hung[benchmark.case.op] = error.failed

    def _load(self, benchmark: Benchmark, sides: Sequence[int] = ()) -> None:
        request = messages.Load(Packed(benchmark.case), benchmark.aspect)
        # An autotuner measures too, so it must have the device to itself.
        if not sides and not any(profile.tunes for profile in benchmark.profiles):
            self._ask_all(request, messages.Done)
            return
        for side in sides or self._order():
            self._ask(side, request, messages.Done)

    def _profile(self, benchmark: Benchmark) -> None:
        """Take the counts, and decide which clocks apply."""
        self._load(benchmark, [0, 1])
        benchmark.profiles = [self._ask(side, messages.Count(), messages.WorkloadFacts) for side in (0, 1)]
        if any(profile.emulated for profile in benchmark.profiles):
            return  # Its time here says nothing about a GPU's.
        if any(profile.uses_device for profile in benchmark.profiles):
            benchmark.undecided = benchmark.clocks & {"wall_time", "device_time"}
        else:
            benchmark.undecided = benchmark.clocks & {"time"}

    def _sample_host(self, benchmark: Benchmark) -> None:
        first_round = not benchmark.profiles
        if first_round:
            self._profile(benchmark)
        host_clocks = benchmark.undecided - {"device_time"}
        if not host_clocks:
            return
        self._load(benchmark, [2] if first_round else [])
        (metric,) = host_clocks
        on_device = metric == "wall_time"
        sides = range(len(SIDES))

        def sample(side: int, loops: int, warm_up: bool = False) -> float:
            return self._ask(side, messages.TimeWall(loops, on_device, warm_up), messages.Seconds).seconds

        # Two calls to warm up, which also size the samples.
        quickest = [min(sample(side, 1), sample(side, 1)) for side in sides]
        if on_device:
            benchmark.loops = 1  # A loop on the device would warm its cache.
        else:
            benchmark.loops = benchmark.loops or math.ceil(_SAMPLE_SECONDS / max(*quickest, 1e-7))
            for side in sides:
                sample(side, benchmark.loops)
        warm_up = on_device and min(quickest) < _SHORT_SECONDS
        samples: list[list[float]] = [[] for _ in SIDES]
        precision = benchmark.thresholds[metric] / 3
        for side in self._interleaved(metric, lambda: Round(*samples).standard_error() < precision):
            samples[side].append(sample(side, benchmark.loops, warm_up))
        benchmark.rounds.setdefault(metric, []).append(Round(*samples))

    def _sample_device(self, benchmark: Benchmark) -> None:
        if "device_time" not in benchmark.undecided:
            return
        self._load(benchmark)
        self._ask_all(messages.StartClock(), messages.Done)
        self._ask_all(messages.Tick(), messages.Done)  # To warm up.
        order = list(self._interleaved("device_time", lambda: True))
        for side in order:
            self._ask(side, messages.Tick(), messages.Done)
        calls = [reply.calls[1:] for reply in self._ask_all(messages.StopClock(), messages.DeviceTimes)]
        if any(len(side) != order.count(0) for side in calls):
            raise _Failed("old", Failure(State.RAISED, "the profiler lost track of the GPU's kernels"))
        for profile, side_calls in zip(benchmark.profiles, calls, strict=False):
            profile.counts["launches"] = statistics.median_low(map(len, side_calls))
        totals = [[sum(launches) for launches in side_calls] for side_calls in calls]
        benchmark.rounds.setdefault("device_time", []).append(Round(*totals))
        if benchmark.compares_launches and len(benchmark.rounds["device_time"]) == 1:
            self._compare_launches(benchmark)

    def _compare_launches(self, benchmark: Benchmark) -> None:
        if benchmark.survey:
            benchmark.same_launches = bool(benchmark.survey.same_launches)
        else:
            old, new, *_ = self._digests()
            benchmark.same_launches = bool(old) and old == new
        if benchmark.same_launches:
            benchmark.undecided.remove("device_time")

    def _digests(self) -> list[str]:
        """Of what each side asks of the GPU. Empty for a call that does not bear being watched."""
        try:
            return [each.digest for each in self._ask_all(messages.DescribeLaunches(), messages.Launches)]
        except _Failed:
            return [""] * len(self._workers)

    def _order(self) -> list[int]:
        return self._chance.sample(range(len(self._workers)), len(self._workers))

    def _interleaved(self, metric: str, precise: Callable[[], bool]) -> Iterator[int]:
        fewest, most, seconds = _SAMPLES[metric]
        end = time.monotonic() + seconds
        for taken in range(most):
            if taken >= fewest and (time.monotonic() > end or precise()):
                return
            yield from self._order()


def _decide(benchmark: Benchmark, comparisons: int, most: int, noise_share: float) -> None:
    # Every look at a comparison spends a share of its error rate.
    alpha = (1 - CONFIDENCE) / (most - LEAST_ROUNDS + 1)

    def estimate(rounds: list[Round], as_if: int | None = None, share: float = 1.0) -> Estimate:
        together = paired(rounds, alpha / comparisons, as_if)
        alone = paired(rounds, alpha, as_if)
        return Estimate(
            together.centre, together.half_width * share, together.noise, alone.half_width * share
        )

    for metric in list(benchmark.undecided):
        rounds = benchmark.rounds.get(metric, [])
        if len(rounds) < LEAST_ROUNDS:
            continue
        benchmark.estimates[metric] = estimate(rounds)
        threshold = benchmark.threshold(metric)
        # Give up if the remaining rounds could not settle it. A later estimate may well be another.
        at_best = estimate(rounds, most, noise_share)
        is_wide = at_best.own_half_width > math.log1p(threshold)
        hopeless = is_wide and at_best.verdict(threshold) is Status.INCONCLUSIVE
        if hopeless or benchmark.estimates[metric].verdict(threshold) is not Status.INCONCLUSIVE:
            benchmark.undecided.remove(metric)
