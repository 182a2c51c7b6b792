"""Everything about a comparison that is decided before anything is installed or run."""

from dataclasses import dataclass
from pathlib import Path

from harness.cases import modes
from harness.checks.performance.workloads import check_names
from harness.errors import UsageError
from harness.report import store
from harness.request import Request, resolve_device, resolve_targets
from harness.suite.loading import Suites, load_suites
from harness.suite.op import Op
from harness.targets.spec import Origin, Spec


@dataclass(frozen=True)
class Plan:
    request: Request
    suites: Suites
    specs: tuple[Spec, ...]
    """The old and the new target, or one to check alone."""
    device: str
    checks: tuple[str, ...]
    ops: tuple[Op, ...]
    labels: dict[str, str]
    """What the report calls each op."""
    modes: tuple[str, ...]
    notices: tuple[str, ...]

    @property
    def packages(self) -> list[str]:
        return [spec.package or "" for spec in self.specs]

    @property
    def package(self) -> str:
        """What the report is about. A package that comes with a suite is only the yardstick of another."""
        subject = min(self.specs, key=lambda spec: spec.kind is Origin.DECLARED)
        return subject.package or ""

    def folder(self, labels: list[str]) -> Path:
        """Where the report goes, once the targets have their labels."""
        if self.request.out:
            return self.request.out
        folder = store.default_folder(self.package, labels)
        return folder / f"shard-{self.request.shard[0]}" if self.request.shard else folder


def make_plan(request: Request) -> Plan:
    """Raises `UsageError` for anything that is wrong with the request."""
    suites = load_suites([*request.config.suites, *request.suites])
    specs = resolve_targets(request, suites)
    packages = [spec.package or "" for spec in specs]
    device = resolve_device(request.device)
    extra_modes = tuple(modes.OPT_IN[name] for name in request.modes)
    if device != "cuda" and request.deep:
        raise UsageError("--deep needs a GPU: a CPU would take hours over 2^31 elements.")
    if device != "cuda" and set(extra_modes) & set(modes.NEED_GPU):
        raise UsageError("--modes graph and stream need a GPU. Here, choose from autocast and compile.")
    if request.pytest and not request.pytest.exists():
        raise UsageError(f"--pytest {request.pytest} does not exist. Give a file or a folder of tests.")
    labels = suites.labels(packages)
    check_names(request.config, [*suites.ops, *labels.values()])

    checks = tuple(check for check in request.checks if len(specs) == 2 or check == "numerics")
    ops = suites.select(packages, request.ops)
    notices = list(request.notices)
    if not {"numerics", "performance"} & set(checks):
        ops = []
    elif not ops and not request.pytest:
        unbound = next(
            name
            for name in reversed(packages)
            if name not in suites.declared_targets or len(set(packages)) == 1
        )
        notices.append(
            f"Numerics and speed were not checked: no suite binds {unbound}. `harness init` starts one."
        )
    if request.shard:
        number, total = request.shard
        ops = ops[number - 1 :: total]
    return Plan(
        request, suites, tuple(specs), device, checks, tuple(ops), labels, extra_modes, tuple(notices)
    )
