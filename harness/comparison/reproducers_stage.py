"""The stage that writes a script for each bug, and keeps those that are seen to show it."""

import time
from collections.abc import Iterator
from dataclasses import replace

from harness.cases.case import Case
from harness.cases.tensors import input_values
from harness.comparison.stage import Context, Interrupted, Results
from harness.explain.reproducer import SCRIPTED_MODES, reproducer
from harness.explain.verifying import fresh_workers, reproduces
from harness.model.finding import Finding
from harness.model.states import State, Status
from harness.report.formatting import counted, listed
from harness.search.result_table import BUGS
from harness.worker.messages import DescribeCall, DirectCall, Ran, RunRequest
from harness.worker.process import Worker, WorkerFailed
from harness.worker.wire import Packed

_WAIT = 60.0
_SHARE = 0.5
"""Of what is left of a budget."""


def write_reproducers(context: Context, results: Results) -> Results:
    if not context.plan.request.reproducers:
        return results
    bugs = [
        (finding, search.bases[finding.id].upstream)
        for search in results.searches
        for finding in search.findings
        if finding.status in BUGS and finding.case
        if finding.status is not Status.PRE_EXISTING or context.plan.wants_old_bugs(search.op)
    ]
    bugs.sort(key=lambda bug: bug[0].status is not Status.REGRESSED)
    deadline = context.share_of_budget(_SHARE)
    scripts: dict[str, str] = {}
    withheld: list[str] = []
    notices = list(results.notices)
    with fresh_workers(context.pool, [worker.release for worker in results.workers]) as fresh:
        try:
            for number, (finding, upstream) in enumerate(bugs):
                if time.monotonic() > deadline:
                    left = len(bugs) - number
                    notices.append(f"There was no time to write {left} of the reproducers. Raise --budget.")
                    break
                context.progress(f"trying reproducers: {number + 1} of {len(bugs)}")
                was_written = False
                for script in _scripts(context, results, finding, upstream):
                    was_written = True
                    if reproduces(fresh, finding, script):
                        scripts[finding.id] = script
                        break
                if was_written and finding.id not in scripts:
                    withheld.append(context.plan.labels[finding.op])
        except KeyboardInterrupt:
            raise Interrupted(replace(results, scripts=scripts)) from None
    if withheld:
        ops = listed(withheld, 3)
        notices.append(
            f"There is no reproducer for {counted(len(withheld), 'finding')} in {ops}: a script with only "
            "that call did not show the bug."
        )
    return replace(results, scripts=scripts, notices=tuple(notices))


def _scripts(
    context: Context, results: Results, finding: Finding, upstream: dict[str, list[int]]
) -> Iterator[str]:
    """The forms that its reproducer can take, the easiest to read first."""
    assert finding.case
    case = Case.from_json(finding.case)
    is_fix = finding.status is Status.FIXED
    worker = results.workers[0 if is_fix else -1]
    side = finding.old if is_fix else finding.new
    has_died = side is not None and side.state in (State.CRASHED, State.HUNG)
    if finding.op in context.plan.suites.recorded:
        can_run = not has_died or finding.aspect == "backward"
        calls = [
            DirectCall(upstream=upstream, complex_outputs=_complex_outputs(worker, case) if can_run else [])
        ]
    else:
        direct = DirectCall() if has_died or case.input_class.form else _direct_call(worker, case)
        calls = [direct, DirectCall()]
    labelled = replace(finding, op=context.plan.labels[finding.op])
    written = set()
    for call in calls:
        script = reproducer(context.plan.suites, worker.release, labelled, call)
        if script and script not in written:
            written.add(script)
            yield script


def _direct_call(worker: Worker, case: Case) -> DirectCall:
    try:
        return worker.ask(DescribeCall(Packed(case)), DirectCall, _WAIT)
    except WorkerFailed:
        return DirectCall()


def _complex_outputs(worker: Worker, case: Case) -> list[str]:
    if case.input_class.mode not in SCRIPTED_MODES:
        return []
    try:
        outcome = worker.ask(RunRequest(Packed(case), input_values(case), {}), Ran, _WAIT).outcome
    except WorkerFailed:
        return []
    return [name for name, tensor in outcome.forward.tensors.items() if tensor.is_complex()]
