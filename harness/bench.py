"""The suites' workloads as pytest-benchmark benchmarks of one target.

    pytest -p harness.bench --pyargs harness.bench --target 1.10.2 --op repeat

The release runs in a worker as always, so pytest-benchmark is given the worker's clock: it advances
only while a call runs, from an idle device with a cold cache until the device is idle again.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from harness.cases.case import Case
from harness.checks.performance.workloads import workloads
from harness.common.errors import HarnessError
from harness.model.states import State
from harness.project.config import find_config, load_config
from harness.project.request import PinnedTarget, Request, resolve_device, resolve_targets
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.worker import messages
from harness.worker.process import Pool, Reply, Worker, WorkerFailed
from harness.worker.wire import Packed

_WAIT = 600.0
_ROUNDS = 30
_SAMPLE_SECONDS = 0.0005
_WORKLOADS = pytest.StashKey[list[tuple[str, str, Case]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernel-harness").addoption
    add("--target", help="any target that `harness compare` takes (default: the first that a suite declares)")
    add("--package", help="the distribution that a bare version means")
    add("--op", action="append", default=[], help="only these ops (a glob; repeatable)")
    add("--suite", action="append", default=[], type=Path, help="a further suite")
    add("--device", default="auto", choices=("auto", "cpu", "cuda"))
    add("--find-links", action="append", default=[], type=Path, help="a folder of wheels or sdists")
    add("--offline", action="store_true", help="use only the cache and --find-links")


def _request(config: pytest.Config) -> Request:
    given = config.option
    policy = load_config(find_config(Path.cwd()))
    target = given.target or load_suites().declared_targets[0]
    index = Index(given.find_links, given.offline)
    return Request(
        [PinnedTarget(target)], policy, given.package, [*policy.suites, *given.suite], given.op, index=index
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # This module is both a plugin and a test module, so pytest calls this twice.
    if _WORKLOADS in metafunc.config.stash or "workload" not in metafunc.fixturenames:
        return
    try:
        request = _request(metafunc.config)
        suites = load_suites(request.suites)
        device = resolve_device(metafunc.config.option.device)
        ops = suites.select([resolve_targets(request, suites)[0].package or ""], request.ops)
        found = [each for op in ops for each in workloads(op, suites, request.config, device)]
    except HarnessError as error:
        pytest.exit(str(error), error.exit_status)
    metafunc.parametrize(
        "workload", range(len(found)), ids=[f"{c.op}-{name}-{aspect}" for name, aspect, c in found]
    )
    metafunc.config.stash[_WORKLOADS] = found


@pytest.fixture(scope="session")
def release_worker(pytestconfig: pytest.Config) -> Iterator[Worker]:
    request = _request(pytestconfig)
    suites = load_suites(request.suites)
    (spec,) = resolve_targets(request, suites)
    with Pool(suites.paths, resolve_device(pytestconfig.option.device)) as pool:
        try:
            worker = pool.worker(install_target(spec, suites, request.index))
            worker.ready()
        except HarnessError as error:
            pytest.exit(str(error), error.exit_status)
        yield worker
        worker.stop()


def test_workload(benchmark: Any, release_worker: Worker, pytestconfig: pytest.Config, workload: int) -> None:
    _, aspect, case = pytestconfig.stash[_WORKLOADS][workload]

    def ask(request: messages.Request, kind: type[Reply]) -> Reply:
        try:
            return release_worker.ask(request, kind, _WAIT)
        except WorkerFailed as failed:
            failure = failed.failure
        if failure.state in (State.GAP, State.UNSUPPORTED) or failure.out_of_memory:
            pytest.skip(failure.message)
        pytest.fail(failure.message)

    ask(messages.Load(Packed(case), aspect), messages.Done)
    profile = ask(messages.Count(), messages.WorkloadFacts)
    if profile.emulated:
        pytest.skip("its Triton kernels run without a GPU here, and that time says nothing about one")
    loops = 1
    if not profile.uses_device:
        loops += int(_SAMPLE_SECONDS / ask(messages.TimeWall(3, on_device=False), messages.Seconds).seconds)
    clock = 0.0

    def call() -> None:
        nonlocal clock
        clock += ask(messages.TimeWall(loops, profile.uses_device), messages.Seconds).seconds

    benchmark._timer = lambda: clock  # Its --benchmark-timer option only takes a global function.
    benchmark.group = case.op
    benchmark.extra_info.update(
        op=case.op, target=release_worker.release.title, device=release_worker.pool.device
    )
    benchmark.pedantic(call, rounds=_ROUNDS, warmup_rounds=2)
    ask(messages.Unload(), messages.Done)
