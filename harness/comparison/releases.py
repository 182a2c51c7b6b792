"""The stages that get the releases ready, and those that compare them without running an op."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.changes.coverage import Coverage
from harness.changes.files import diff_source
from harness.checks.api.diff import changed_at_import
from harness.common.errors import BrokenRelease
from harness.comparison.plan import Plan
from harness.comparison.stage import Context, Results
from harness.model.report import Target
from harness.targets import excerpt, trees
from harness.targets.dependencies import SHARED
from harness.targets.install import install_target, label_of


def not_installed(plan: Plan) -> Results:
    return Results(tuple(Target(spec.package or "", label_of(spec)) for spec in plan.specs))


def install(plan: Plan, progress: Callable[[str], None]) -> Results:
    targets = []
    releases = []
    notices: list[str] = []
    for spec, side, package in zip(plan.specs, plan.request.sides, plan.packages, strict=True):
        stage = f"installing {package} {label_of(spec)}"
        progress(stage)
        index = plan.request.index.showing(functools.partial(_show_step, progress, stage))
        try:
            release = install_target(spec, plan.suites, index, side.pins, plan.request.config.requires)
        except BrokenRelease as broken:
            targets.append(Target(package, label_of(spec), broken=str(broken)))
            continue
        # Shards of a working tree have one label, whatever the tree held when each of them ran.
        sources = (
            [path for name, path in release.files().items() if name.endswith(".py")]
            if plan.request.shard
            else []
        )
        fingerprint = trees.fingerprint(release.root, sources)[:16] if sources else ""
        targets.append(Target(package, release.label, release.version, fingerprint=fingerprint))
        is_toolchain = package in SHARED and bool(plan.programs)
        releases.append(replace(release, is_toolchain=is_toolchain, build_limit=plan.request.build_limit))
        notices += release.notices
    notices += _broken_base(targets)
    if targets[-1].broken:
        releases = []
    if len(set(plan.packages)) == 1 and any(release.wants_cuda for release in releases):
        releases = [replace(release, wants_cuda=True) for release in releases]  # Both sides get the same.
    return Results(tuple(targets), tuple(releases), notices=tuple(notices))


def _broken_base(targets: Sequence[Target]) -> list[str]:
    sequel = "" if targets[-1].broken else "\nThe new release was checked alone, against the oracles."
    return [target.broken + sequel for target in targets[:-1] if target.broken]


def _show_step(progress: Callable[[str], None], stage: str, step: str) -> None:
    progress(f"{stage}: {step}")


def compare_source(context: Context, results: Results) -> Results:
    plan = context.plan
    if plan.ops or plan.programs:
        for release in results.releases:
            context.pool.launcher(release)  # It imports torch meanwhile.
    if len(set(plan.packages)) > 1 and not plan.ops and not plan.programs:
        reason = "Two different packages share no source or names, and no op was run."
        return replace(results, unfinished=(*results.unfinished, reason))
    if not results.share_source:
        return results
    context.progress("comparing source")
    if "numerics" in plan.checks:
        changed = Coverage(*results.releases)
        context.pool.watch(results.releases, changed.watchlists)
        results = replace(results, changed=changed)
    if "source" in plan.checks:
        results = replace(results, source=diff_source(*results.releases))
    return results


def import_releases(context: Context, results: Results) -> Results:
    """Each in a worker of its own."""
    plan = context.plan
    if not plan.ops and not plan.programs:
        return results
    context.progress("starting workers")
    started = [context.pool.worker(release) for release in results.releases]
    for worker in started:
        worker.start()
    targets = list(results.targets)
    workers = []
    for index, worker in enumerate(started, len(targets) - len(started)):
        try:
            worker.ready()
        except BrokenRelease as broken:
            targets[index] = replace(targets[index], broken=str(broken))
            continue
        shims = worker.facts.shims
        if excerpt.is_wanted(plan.suites.package(worker.release.package)):
            shims = [f"only {worker.release.module} is taken from the release, and nothing is built", *shims]
        targets[index] = replace(targets[index], libraries=worker.facts.libraries, shims=shims)
        workers.append(worker)
    notices = [each for each in results.notices if each not in _broken_base(results.targets)]
    notices += _broken_base(targets)
    if targets[-1].broken:
        workers = []
    findings = list(results.findings)
    if len(workers) == 2:
        old, new = workers
        findings += changed_at_import(new.release.module, old.facts.settings, new.facts.settings)
    return replace(
        results,
        targets=tuple(targets),
        workers=tuple(workers),
        findings=tuple(findings),
        notices=tuple(notices),
    )
