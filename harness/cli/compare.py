"""The commands that run releases: `compare`, `gate`, `check`, `replay`, `history` and `init`."""

import argparse
import dataclasses
import itertools
import tempfile
import time
from pathlib import Path

from harness.cli.histories import finish_history
from harness.cli.progress import progress
from harness.cli.report import show
from harness.common.errors import UsageError
from harness.model.report import SCHEMA, Report, Run, Target
from harness.model.states import Status, Verdict
from harness.project import policy
from harness.project.config import Config, find_config, load_config, parse_threshold, read_table
from harness.project.programs import parse_programs
from harness.project.request import PinnedTarget, Request
from harness.project.verdict import concluded, exit_status
from harness.report import store
from harness.report.formatting import printable
from harness.targets import git
from harness.targets.index import Index
from harness.targets.spec import parse_target

_OPTIONAL_FLAGS = (
    "architecture", "budget", "build_limit", "cases", "cold_start", "deep", "explain", "fail_fast", "full",
    "jobs", "modes", "out", "seed", "shard", "steps",
)  # fmt: skip


def compare(options: argparse.Namespace) -> int:
    pairs = list(itertools.pairwise([options.old, *options.new]))
    status = 0
    for number, (old, new) in enumerate(pairs):
        request = request_from(
            options, [PinnedTarget(old, options.old_with), PinnedTarget(new, options.new_with)]
        )
        if options.out and len(pairs) > 1:
            request = dataclasses.replace(
                request, out=options.out / store.default_folder("", [old, new]).name
            )
        if number:
            print()
        report, interrupted = _run(request, options.all)
        if interrupted:
            return 3
        status = max(status, exit_status(report, gate=False))
    return status


def gate(options: argparse.Namespace) -> int:
    if options.fill_cache:
        return _fill_cache(options)
    if options.report:
        if options.old:
            raise UsageError("Give either --report or targets, not both.")
        path = store.locate(options.report)
        report = concluded(store.load(path), config_from(options))
        show(report, path, options.all)
    elif any((target or "").lower().endswith(".json") for target in (options.old, options.new)):
        report = _gate_saved_timings(options)
    else:
        old = options.old or f"git:{git.merge_base(Path.cwd())}"
        sides = [PinnedTarget(old, options.old_with), PinnedTarget(options.new or ".", options.new_with)]
        with tempfile.TemporaryDirectory() as scratch:
            request = _with_policy(request_from(options, sides), options, Path(scratch))
            report, _ = _run(
                dataclasses.replace(request, finds_old_bugs=options.full), options.all, is_gate=True
            )
    return exit_status(report, gate=True)


def _fill_cache(options: argparse.Namespace) -> int:
    with progress() as say:
        from harness.comparison.cache_filling import fill_cache
        from harness.comparison.plan import make_plan

        done = fill_cache(make_plan(request_from(options, [PinnedTarget("git:HEAD", options.old_with)])), say)
    print(printable(done))
    return 0


def check(options: argparse.Namespace) -> int:
    if "numerics" not in options.only:
        raise UsageError(
            "One target can only be checked for numerics. The other checks need `harness compare`."
        )
    report, _ = _run(request_from(options, [PinnedTarget(options.target)]), options.all)
    return exit_status(report, gate=True)


def replay(options: argparse.Namespace) -> int:
    from harness.explain.replay import replay_finding

    path = store.locate(options.report)
    report = store.load(path)
    options.package = options.package or (None if "==" in options.target else report.package)
    status, summary = replay_finding(
        report, options.id, request_from(options, [PinnedTarget(options.target)]), path.parent
    )
    print(printable(summary))
    return {Status.SAME: 0, Status.REGRESSED: 1}.get(status, 3)


def history(options: argparse.Namespace) -> int:
    with progress() as say:
        from harness.comparison.series import Series

        series = Series(request_from(options, [PinnedTarget(options.first), PinnedTarget(options.last)]), say)
        found = series.run()
    status = finish_history(found, series.folder, options.all)
    return 3 if series.interrupted else status


def init(options: argparse.Namespace) -> int:
    with progress() as say:
        from harness.scaffold.writing import initialise

        done = initialise(options.package, Index(options.find_links, options.offline), options.action, say)
    print(*map(printable, done), sep="\n")
    return 0


def _with_policy(request: Request, options: argparse.Namespace, scratch: Path) -> Request:
    target = request.sides[0].target.strip()
    config_file = find_config(Path.cwd())
    old = parse_target(target) if target.startswith("git:") else None
    if old is None or old.place:
        if options.base_policy:
            raise UsageError("--base-policy needs OLD to be a ref of this repository, such as git:main.")
        return request
    # Where the change deletes the file, the base may still have one.
    place = config_file or Path.cwd() / "pyproject.toml"
    base_file = policy.base_config(place, git.commit_of(Path.cwd(), old.wanted), scratch)
    changed = policy.changes(place, base_file)
    uses_base = options.base_policy and base_file is not None and bool(read_table(base_file))
    if uses_base:
        config = config_from(options, base_file, place.parent)
        programs = policy.programs_under_base(config.programs, request.config.programs)
        request = dataclasses.replace(request, config=dataclasses.replace(config, programs=programs))
    request = dataclasses.replace(request, runs_removed_tests=options.base_policy)
    if not changed:
        return request
    whose = "base's" if uses_base else "edited"
    notice = f"This change edits what judges it: {', '.join(changed)}. The {whose} copies were used."
    return dataclasses.replace(request, notices=[notice])


def config_from(options: argparse.Namespace, file: Path | None = None, project: Path | None = None) -> Config:
    config = load_config(file or find_config(Path.cwd()), project)
    given = [parse_threshold(text) for text in getattr(options, "threshold", [])]
    return dataclasses.replace(config, thresholds=[*config.thresholds, *given])


def request_from(options: argparse.Namespace, sides: list[PinnedTarget]) -> Request:
    # Not every command has every flag.
    given = {name: getattr(options, name) for name in _OPTIONAL_FLAGS if hasattr(options, name)}
    if hasattr(options, "only"):
        given["checks"] = options.only
    if hasattr(options, "script"):
        programs = parse_programs(options.script or [], options.pytest or [], options.calls or [])
        selection = [word for flag in options.selection or [] for word in flag]
        given["programs"] = dataclasses.replace(programs, pytest=[*programs.pytest, *selection])
    return Request(
        sides,
        config_from(options),
        options.package,
        options.suite,
        options.op,
        device=options.device,
        index=Index(options.find_links, options.offline),
        **given,
    )


def _run(request: Request, everything: bool, is_gate: bool = False) -> tuple[Report, bool]:
    started = time.monotonic()
    with progress() as say:
        from harness.comparison import run
        from harness.comparison.plan import make_plan
        from harness.comparison.prose_only import changes_only_prose

        plan = make_plan(request)
        is_settled = is_gate and changes_only_prose(plan)
        comparison = run.without_running(plan) if is_settled else run.compare(plan, say, started=started)
        path = run.despite_interruption(comparison.save)
    show(comparison.report, path, everything)
    return comparison.report, comparison.interrupted


def _gate_saved_timings(options: argparse.Namespace) -> Report:
    from harness.checks.performance.saved import UNPAIRED, compare_saved

    if not all((target or "").lower().endswith(".json") for target in (options.old, options.new)):
        raise UsageError(
            "Give two pytest-benchmark JSON files, or judge a report with `harness gate --report PATH`."
        )
    config = config_from(options)
    old = Path(options.old)
    new = Path(options.new)
    package = options.package or "benchmarks"
    findings = compare_saved(old, new, config)
    report = Report(
        SCHEMA,
        package,
        Verdict.INCOMPLETE,
        findings,
        Target(package, new.name),
        Target(package, old.name),
        Run(),
    )
    report = concluded(dataclasses.replace(report, notices=[UNPAIRED]), config)
    show(
        report,
        store.save(report, options.out or store.default_folder(package, [old.stem, new.stem])),
        options.all,
    )
    return report
