"""The stages that compile and time the ops."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from harness.changes.files import diff_source
from harness.checks.compiled import compare_compiled
from harness.checks.performance.findings import findings as findings_of
from harness.checks.performance.sampling import Benchmark, Sampler, SideFailure
from harness.checks.performance.selection import changed_code, left_out
from harness.checks.performance.workloads import workloads
from harness.comparison.plan import Plan
from harness.comparison.stage import Context, Interrupted, Results
from harness.model.finding import Finding
from harness.model.states import State, Status
from harness.worker.outcome import Failure

# Of what is left of a budget. The later stages get the rest.
_COMPILING_SHARE = 0.55
_TIMING_SHARE = 0.85


def compile_kernels(context: Context, results: Results) -> Results:
    """Without a GPU: the kernels of each op's largest case, unless the change cannot reach the op."""
    plan = context.plan
    architecture = plan.request.architecture
    searches = sorted(results.searches, key=lambda search: not search.runs_changed_code)
    cases = [each.largest.case() for each in searches if each.largest and not (each.short_pass or each.hung)]
    if not cases or not plan.request.machine_code:
        return results
    # Two packages have no kernel in common to compare.
    workers = results.workers if results.paired and results.share_source else results.workers[-1:]
    old, new = (workers[side].facts.libraries.get("triton") for side in (0, -1))
    if old != new:
        notice = (
            f"Triton differs ({old} against {new}) and there is no GPU here. The kernels were compiled "
            "and run on the CPU; the run-time behaviour of the compiled kernels was not checked."
        )
        results = replace(results, notices=(*results.notices, notice))

    deadline = context.share_of_budget(_COMPILING_SHARE if results.paired else 1.0)
    findings: list[Finding] = []
    try:
        for number, case in enumerate(cases, 1):
            if time.monotonic() > deadline:
                reason = f"Not every kernel was compiled for {architecture}. Raise --budget."
                results = replace(results, unfinished=(*results.unfinished, reason))
                break
            context.progress(f"compiling for {architecture}: op {number} of {len(cases)}")
            threshold = plan.request.config.thresholds_of(plan.labels[case.op])["spills"]
            found = compare_compiled(workers, case, architecture, threshold, not plan.request.may_save_work)
            findings += [finding for finding in found if finding.kind in plan.request.checks]
    except KeyboardInterrupt:
        raise Interrupted(replace(results, compiled=tuple(findings))) from None
    return replace(results, compiled=tuple(findings))


def time_workloads(context: Context, results: Results) -> Results:
    plan = context.plan
    if not results.paired or "performance" not in plan.checks:
        return results
    for worker in results.workers:
        worker.stop()  # Timing has the machine to itself.
    config = plan.request.config
    benchmarks = []
    changed = {search.op for search in results.searches if search.runs_changed_code}
    hung = {search.op for search in results.searches if search.hung}
    for op in sorted(plan.ops, key=lambda op: op.name not in changed):
        if op.name in results.unchanged:
            continue
        label = plan.labels[op.name]
        for name, aspect, case in workloads(op, plan.suites, config, plan.device, label):
            benchmarks.append(
                Benchmark(case, name, aspect, config.thresholds_of(label), compares_launches=True)
            )
            if op.name in hung:
                benchmarks[-1].failed = SideFailure("new", Failure(State.GAP, "not timed: the op hung"))
    old, new = results.releases
    sampler = Sampler(context.pool, old, new, plan.request.seed, plan.request.cold_start)
    sampler.deadline = context.share_of_budget(_TIMING_SHARE)
    if plan.device == "cuda":
        sampler.gpu = f"GPU-{torch.cuda.get_device_properties().uuid}"

    def measured() -> Results:
        notices = (*results.notices, *sampler.notices)
        return replace(results, benchmarks=tuple(benchmarks), ceilings=sampler.ceilings, notices=notices)

    try:
        if plan.device == "cuda" and _may_leave_out(plan, results):
            sampler.survey(benchmarks, context.progress)
            _leave_out_needless(benchmarks, results)
        sampler.measure(benchmarks, context.progress)
    except KeyboardInterrupt:
        raise Interrupted(measured()) from None
    slower: dict[str, str] = {}
    for benchmark in benchmarks:
        for finding in findings_of(benchmark, {}, tf32=False):
            if finding.status is Status.REGRESSED:
                slower.setdefault(plan.labels[finding.op], finding.summary)
    for label, summary in slower.items():
        context.progress.found(f"{label} costs more: {summary}")
    return measured()


def _may_leave_out(plan: Plan, results: Results) -> bool:
    """Whether the source is all that differs, and the user has not asked for every workload."""
    old, new = results.workers
    request = plan.request
    is_same_setting = results.share_source and old.facts.libraries == new.facts.libraries
    return is_same_setting and request.may_save_work and request.short_pass and "numerics" in plan.checks


def _leave_out_needless(benchmarks: Sequence[Benchmark], results: Results) -> None:
    changes = results.changed.changes if results.changed else []
    changed = changed_code(diff_source(*results.releases), [(each.file, each.line) for each in changes])
    surveys = {index: each.survey for index, each in enumerate(benchmarks) if each.survey and not each.failed}
    for index, reason in left_out(surveys, changed).items():
        benchmarks[index].left_out = reason
