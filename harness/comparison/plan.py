"""Everything about a comparison that is decided before anything is installed or run."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.cases import modes
from harness.checks.performance.workloads import check_names
from harness.common.errors import UsageError
from harness.model.finding import Finding
from harness.programs.notebooks import is_notebook, read_notebook
from harness.project.programs import Programs
from harness.project.request import Request, resolve_device, resolve_targets
from harness.project.verdict import fails
from harness.recording import file
from harness.recording.model import Recording
from harness.recording.ops import with_recording
from harness.report import store
from harness.suite.loading import Suites, load_suites
from harness.suite.op import Op
from harness.targets.dependencies import SHARED
from harness.targets.spec import Origin, Spec


@dataclass(frozen=True)
class Plan:
    request: Request
    suites: Suites
    specs: tuple[Spec, ...]
    """The old and the new target, or one to check alone."""
    device: str
    checks: tuple[str, ...]
    modes: tuple[str, ...]
    programs: Programs
    recordings: tuple[Recording, ...]
    """The saved ones among the programs."""
    notices: tuple[str, ...]
    ops: tuple[Op, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    """What the report calls each op."""
    starts_with_nearest_tests: bool = False
    """Whether a regression in the tests nearest to the change, or in their calls, ends the run."""

    @property
    def packages(self) -> list[str]:
        return [spec.package or "" for spec in self.specs]

    @property
    def package(self) -> str:
        """What the report is about. A package that comes with a suite is only the yardstick of another."""
        subject = min(self.specs, key=lambda spec: spec.kind is Origin.DECLARED)
        return subject.package or ""

    def fails(self, new_version: str, finding: Finding) -> bool:
        """Whether the project's policy lets this finding fail a gate."""
        return fails(self.labelled(finding), self.request.config, new_version)

    def wants_old_bugs(self, op: str) -> bool:
        """Someone who gives a script does not wait for those of a suite's ops, which it may never use."""
        request = self.request
        is_beside_the_point = bool(request.programs.scripts) and op not in self.suites.recorded
        return request.finds_old_bugs and (request.full or bool(request.ops) or not is_beside_the_point)

    def labelled(self, finding: Finding) -> Finding:
        """Without the op's family, where the package has only one op of that name."""
        label = self.labels.get(finding.op, finding.op)
        return replace(finding, op=label, id=finding.id.replace(f".{finding.op}.", f".{label}.", 1))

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
    configured = request.config.programs
    if request.config.package and canonicalize_name(request.config.package) not in packages:
        configured = Programs()  # They are another package's.
    programs = request.programs.or_else(configured)
    (programs.with_existing_tests() if programs.may_be_gone else programs).check()
    for script, *_ in programs.scripts:
        if is_notebook(script):
            read_notebook(Path(script))  # So that a damaged one is refused before anything is installed.
    if set(packages) & set(SHARED) and (programs.pytest or programs.calls):
        raise UsageError(
            "Releases of torch or Triton are compared on a script: give one with --script. For a package's "
            "tests or calls, name that package in the targets, and pin these with --old-with and --new-with."
        )
    check_names(request.config, [*suites.ops, *suites.labels(packages).values()])
    checks = tuple(check for check in request.checks if len(specs) == 2 or check == "numerics")
    if not {"numerics", "performance"} & set(checks) and not request.programs:
        programs = Programs()
    recordings = tuple(file.load(path) for path in programs.calls)
    plan = Plan(
        request,
        suites,
        tuple(specs),
        device,
        checks,
        extra_modes,
        programs,
        recordings,
        tuple(request.notices),
        starts_with_nearest_tests=not (request.finds_old_bugs or request.shard or programs.scripts),
    )
    plan = _with_ops(plan, is_final=not programs)
    if programs or not {"numerics", "performance"} & set(checks) or suites.select(packages, request.ops):
        return plan
    unbound = next(
        name for name in reversed(packages) if name not in suites.declared_targets or len(set(packages)) == 1
    )
    or_init = "" if request.config.package else ", or run `harness init`"
    notice = (
        f"Numerics and speed were not checked: nothing calls {unbound}. Give a program that uses it with "
        f"--script or --pytest{or_init}."
    )
    return replace(plan, notices=(*plan.notices, notice))


def with_recorded_ops(plan: Plan, recording: Recording) -> Plan:
    """The plan that the later stages follow, once the programs have run."""
    return _with_ops(
        replace(plan, suites=with_recording(plan.suites, recording, plan.packages)),
        is_final=bool(recording.calls),
    )


def _with_ops(plan: Plan, is_final: bool) -> Plan:
    ops = plan.suites.select(plan.packages, plan.request.ops, is_final)
    # torch has a suite too, which says nothing about a user's script.
    is_about_a_script = set(plan.packages) <= set(SHARED) and plan.programs.scripts and not plan.request.ops
    if is_about_a_script or not {"numerics", "performance"} & set(plan.checks):
        ops = []
    if plan.request.shard:
        number, total = plan.request.shard
        ops = ops[number - 1 :: total]
    return replace(plan, ops=tuple(ops), labels=plan.suites.labels(plan.packages))
