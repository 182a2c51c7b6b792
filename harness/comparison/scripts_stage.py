"""Runs the user's scripts on both releases, and settles what their differences mean once the ops are
searched.
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from harness.checks.scripts.findings import ScriptFinding, findings_of, summary_of
from harness.checks.scripts.procedure import Procedure, ScriptOutcome
from harness.comparison.stage import Context, Results, must_stop
from harness.model.finding import Finding
from harness.model.report import ScriptRun
from harness.model.states import Kind, Status
from harness.programs.script_runs import Script, ScriptExecution
from harness.recording import journal
from harness.recording.model import Call, Program, Recording, Unrecorded, Use
from harness.report.formatting import counted
from harness.search import script_calls
from harness.worker.messages import RecordTo
from harness.worker.script_messages import End, Instructions

STOP_AT_A_STEP_AFTER = 300.0
MOST_SECONDS = 600.0
"""For the first run of a script. The others go as far as that one did."""
_FIRST_RUN_SHARE = 0.15
_ALL_RUNS_SHARE = 0.7
"""Of what is left of a budget."""


def run_script(
    context: Context, results: Results, command: Sequence[str], wants_cuda: bool, recording: Recording | None
) -> Results:
    """Its calls on the old release are added to the recording."""
    plan = context.plan
    scratch = Path(context.until_the_end.enter_context(tempfile.TemporaryDirectory(prefix="harness-")))
    script = Script(command, context.pool, scratch, wants_cuda)
    old, new = results.workers[0].release, results.workers[-1].release
    deadline = context.share_of_budget(_ALL_RUNS_SHARE)
    allowed = max(context.share_of_budget(_FIRST_RUN_SHARE) - time.monotonic(), 1)
    module = "" if old.is_toolchain else old.module
    instructions = Instructions("", module, plan.request.steps, min(STOP_AT_A_STEP_AFTER, allowed))
    record = RecordTo(str(scratch / "calls"), len(recording.calls)) if recording else None

    context.progress(f"running {script.name}: on the {'old ' if results.paired else ''}release")
    (scratch / "calls").touch()
    first = script.run(old, instructions, min(MOST_SECONDS, 2 * allowed), record)
    if recording:
        _add_calls(recording, script, first, scratch / "calls")
    if script.notebook and script.notebook.skipped:
        skipped = counted(script.notebook.skipped, "shell command or magic", "shell commands and magics")
        results = replace(results, notices=(*results.notices, f"{skipped} of {script.name} did not run."))
    if not results.paired or "numerics" not in plan.checks:
        return _with_unfinished(results, script, "" if first.is_whole else first.ending.failure)

    procedure = Procedure(script, old, new, deadline, context.progress)
    outcome = procedure.compare(first, instructions)
    found = findings_of(script, outcome, new)
    as_written = _compare_as_written(context, procedure, outcome)
    if as_written:
        # With no calls to go by, it would report each earlier difference again under the script's name.
        has_parted = any(each.finding.status is not Status.SAME for each in found)
        further = findings_of(script, as_written, new)
        if as_written.now_fails or not has_parted:
            found = [each for each in found if each.finding.status is not Status.SAME]
            found += [
                each
                for each in further
                if not has_parted or (each.finding.new and not each.finding.new.output)
            ]
    run = summary_of(script, outcome, as_written)
    _say(context, run, found)
    results = replace(
        results,
        script_runs=(*results.script_runs, run),
        from_scripts=(*results.from_scripts, *found),
        marks=results.marks
        if run.limit or not outcome.new.is_whole
        else results.marks.union(outcome.new.ending.marks),
    )
    is_unfinished = (
        not first.is_whole or outcome.is_out_of_time or not (outcome.new.is_whole or outcome.now_fails)
    )
    return _with_unfinished(results, script, run.limit if is_unfinished else "")


def _compare_as_written(
    context: Context, procedure: Procedure, traced: ScriptOutcome
) -> ScriptOutcome | None:
    """Tracing calls turns `torch.compile` off, and takes time. These runs have neither drawback."""
    ending = traced.old.ending
    has_kernels_to_check = ending.compiles and (procedure.script.wants_cuda or procedure.old.wants_cuda)
    is_wanted = context.plan.device == "cuda" or ending.depends_on_compiling or has_kernels_to_check
    if not (is_wanted and traced.old.is_whole and traced.new.is_whole) or traced.is_out_of_time:
        return None
    instructions = msgspec.structs.replace(traced.instructions, as_written=True)
    context.progress(f"running {procedure.script.name}: as it is written, on the old release")
    seconds = min(MOST_SECONDS + procedure.wait(traced.old), max(procedure.deadline - time.monotonic(), 1))
    first = procedure.script.run(procedure.old, instructions, seconds)
    return procedure.compare(first, instructions, compares_values=first.ending.compiles)


def _add_calls(recording: Recording, script: Script, run: ScriptExecution, path: Path) -> None:
    journal.read_into(recording, path)
    placed: list[Call | Use | Unrecorded] = [*recording.calls, *recording.uses, *recording.unrecorded]
    for entry in placed:
        entry.place = script.shown(entry.place)
    failure = script.shown(run.ending.failure)
    if run.ending.end is End.HUNG:
        failure += "; make it shorter, or use `harness record`"
    recording.programs.append(Program(script.name, failure=failure[:300], end=len(recording.calls)))


def _with_unfinished(results: Results, script: Script, reason: str) -> Results:
    if not reason:
        return results
    text = f"{script.name} was not compared to its end: {script.shown(reason)}."
    return replace(results, unfinished=(*results.unfinished, text))


def _say(context: Context, run: ScriptRun, found: Sequence[ScriptFinding]) -> None:
    """As soon as it is known, since the variations of its calls take longer."""
    differing = [each.finding for each in found if each.finding.status is not Status.SAME]
    if differing:
        first = differing[0]
        context.progress.found(": ".join([first.place, *({first.op} - {run.name}), first.summary]))
    elif not run.limit:
        context.progress.found(f"{run.name} gives the same results on both releases")


def settle_script_findings(context: Context, results: Results) -> Results:
    """A call's results may have changed because it was fixed, or draws other numbers. Its search can tell."""
    plan = context.plan
    version = results.targets[-1].version
    searches = {each.op: each for each in results.searches}
    failing = [each for search in results.searches for each in search.findings if plan.fails(version, each)]
    is_cut_short = must_stop(plan, results)

    def settled(found: ScriptFinding) -> Finding:
        finding = found.finding
        search = searches.get(finding.op)
        if finding.status is not Status.REGRESSED or not found.is_a_value or search is None:
            return finding
        if any(each.op == finding.op for each in failing):
            return finding
        statuses = {each.status for each in search.findings if each.aspect == finding.aspect}
        reason = search.excuse_of_script_calls
        if Status.REGRESSED in statuses and search.changed_script_calls:
            reason = "the call's regression is accepted"
        elif (
            Status.FIXED in statuses and found.is_first_call
        ):  # A large call is only checked in smaller forms.
            reason = script_calls.FIXED
        return replace(finding, status=Status.CHANGED, warning=reason) if reason else finding

    def is_wanted(found: ScriptFinding) -> bool:
        finding = found.finding
        if finding.kind is Kind.MEMORY:  # The search also names the call.
            regressed = (
                each
                for search in results.searches
                for each in search.findings
                if each.status is Status.REGRESSED
            )
            return all(each.kind is not Kind.MEMORY for each in regressed)
        if finding.op not in plan.suites.ops or not found.is_a_value:
            return True
        if is_cut_short:  # A search that did not end cannot tell a fix from a regression.
            return any(each.op == finding.op for each in failing)
        return finding.op in searches or not plan.request.shard

    kept = (
        replace(each, finding=settled(each), is_a_value=False)
        for each in filter(is_wanted, results.from_scripts)
    )
    return replace(results, from_scripts=tuple(kept))
