"""Which runs the comparison of one script takes. Each further run is made only if those before ask for it.

| runs | when |
| --- | --- |
| the old release, and the new one | always |
| the old one again, to see whether the script repeats itself | if they differ at all |
| the old one perturbed by one rounding, for the noise floor | if values differ |
| three more perturbed runs | if a difference is past that floor, and might still be a near tie |
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from harness.judge import divergence, drift
from harness.judge.divergence import Divergence, TraceComparison
from harness.judge.traces import Traces, pairs
from harness.programs.script_runs import Script, ScriptExecution
from harness.targets.release import Release
from harness.worker import trace_file
from harness.worker.programs.trace.alignment import Counterparts
from harness.worker.script_messages import BrokenKernel, End, Instructions, Noise, kept_file
from harness.worker.trace_file import Key, Role, written_name

_FURTHER_NOISE = ((1, drift.MARGIN), (1, -drift.MARGIN), (2, drift.MARGIN))
"""Seeds and roundings. A near tie that the new release tips is tipped by one of two opposite perturbations.
"""


@dataclass(frozen=True)
class ScriptOutcome:
    instructions: Instructions
    old: ScriptExecution
    new: ScriptExecution
    comparison: TraceComparison
    ends_repeatably: bool = True
    broken_kernels: tuple[BrokenKernel, ...] = ()
    is_out_of_time: bool = False

    @property
    def now_fails(self) -> bool:
        """Whether the new release fails, or hangs, at a point that the old one gets past."""
        old, new = self.old.ending, self.new.ending
        if new.end not in (End.FAILED, End.HUNG) or not self.ends_repeatably or self.is_out_of_time:
            return False
        return self.old.is_whole or (
            new.end is End.FAILED and new.place != old.place and _is_shorter(self.new, self.old)
        )


@dataclass(frozen=True)
class Procedure:
    script: Script
    old: Release
    new: Release
    deadline: float
    progress: Callable[[str], None]

    def compare(
        self, first: ScriptExecution, instructions: Instructions, compares_values: bool = True
    ) -> ScriptOutcome:
        """`first` is the old release's run, made with these instructions."""
        instructions = msgspec.structs.replace(instructions, seconds=math.inf)
        if first.ending.end is End.STOPPED:
            instructions = msgspec.structs.replace(instructions, steps=first.ending.steps)
        elif first.ending.end is End.HUNG:
            instructions = msgspec.structs.replace(instructions, until=_last_event(first))

        def run(release: Release, what: str, **changes: object) -> ScriptExecution:
            self.progress(f"running {self.script.name}: {what}")
            return self.script.run(
                release, msgspec.structs.replace(instructions, **changes), self.wait(first)
            )

        new = run(self.new, "on the new release", keep_where_unlike=str(first.folder))
        traces = Traces(first.folder, new.folder)
        ends_alike = _ends_alike(first, new)
        ends_repeatably = True
        broken: tuple[BrokenKernel, ...] = ()
        has_differences, kept = _differences(traces) if compares_values else (False, ())
        if has_differences or not ends_alike:
            is_migration = bool(new.ending.broken_kernels)
            repeat = run(self.old, "on the old release again", keep=kept, saves_launches=is_migration)
            traces = replace(traces, repeat=repeat.folder)
            if not ends_alike and new.ending.end is not End.GAP:
                again = new if new.ending.end is End.HUNG else run(self.new, "on the new release again")
                ends_repeatably = _ends_alike(first, repeat) and _ends_alike(new, again)
            if is_migration and not ends_alike:
                survey = run(
                    self.new, "past each kernel that does not compile", launches_from=str(repeat.folder)
                )
                # A script may try a kernel, and do without it.
                known = {each.name for each in first.ending.broken_kernels}
                found = (*new.ending.broken_kernels, *survey.ending.broken_kernels)
                broken = tuple(dict.fromkeys(each for each in found if each.name not in known))

        noise = _noise_for(traces, instructions) if has_differences else None
        if noise:
            perturbed = run(self.old, "perturbed by one rounding", noise=noise, keep=kept)
            traces = replace(traces, perturbed=[(perturbed.folder, 1.0)])
        comparison = divergence.compare(traces) if compares_values else TraceComparison()
        first_noise = traces.perturbed
        suspects = comparison.divergences
        if noise and not all(map(_is_beyond_doubt, suspects)):
            # As far as the last suspect will do, unless clearing one brings a later one to light.
            for until in dict.fromkeys(
                [(suspects[-1].pair.process, suspects[-1].pair.old.key), instructions.until]
            ):
                traces = replace(traces, perturbed=first_noise)
                for seed, roundings in _FURTHER_NOISE:
                    further = msgspec.structs.replace(noise, seed=seed, roundings=roundings)
                    made = run(
                        self.old,
                        "perturbed again, to confirm a difference",
                        noise=further,
                        keep=kept,
                        until=until,
                    )
                    traces = replace(traces, perturbed=[*traces.perturbed, (made.folder, roundings)])
                comparison = divergence.compare(traces)
                if _places(comparison.divergences) <= _places(suspects):
                    break
        is_out_of_time = time.monotonic() > self.deadline
        return ScriptOutcome(instructions, first, new, comparison, ends_repeatably, broken, is_out_of_time)

    def wait(self, first: ScriptExecution) -> float:
        return max(min(first.patience, self.deadline - time.monotonic()), 1.0)


def ends_as_before(script: Script, outcome: ScriptOutcome, release: Release) -> bool:
    """An experiment: whether the script ends on this release as it did on the old one."""
    return _ends_alike(outcome.old, script.run(release, outcome.instructions, outcome.old.patience))


def agrees_as_before(script: Script, outcome: ScriptOutcome, found: Divergence, release: Release) -> bool:
    """An experiment: whether a divergence is gone on this release. The script runs only as far as that."""
    pair = found.pair
    instructions = msgspec.structs.replace(outcome.instructions, until=(pair.process, pair.old.key))
    run = script.run(release, instructions, outcome.old.patience)
    event = next(
        (each for each in trace_file.read(run.folder, pair.process) if each.key == pair.old.key), None
    )
    if event is None or event.raised != pair.old.raised or found.value is None:
        return event is not None and event.raised == pair.old.raised
    if found.value.name not in event.outputs:
        return False
    left = drift.gap(found.value.old, event.outputs[found.value.name])
    return not found.value.allowance.is_exceeded_by(left) and left.distance < found.value.gap.distance


def _ends_alike(one: ScriptExecution, other: ScriptExecution) -> bool:
    if one.ending.end is End.HUNG or one.is_whole:
        return other.is_whole or other.ending.end is one.ending.end
    first, second = ((each.end, each.place, each.exception) for each in (one.ending, other.ending))
    return first == second


def _is_shorter(one: ScriptExecution, other: ScriptExecution) -> bool:
    lengths = [
        sum(not each.raised for each in trace_file.read(run.folder, trace_file.MAIN)) for run in (one, other)
    ]
    return lengths[0] < lengths[1]


def _last_event(run: ScriptExecution) -> tuple[str, Key] | None:
    last = None
    for event in trace_file.read(run.folder, trace_file.MAIN):
        last = (trace_file.MAIN, event.key)
    return last


def _differences(traces: Traces) -> tuple[bool, tuple[tuple[str, Key], ...]]:
    """Whether the two runs differ in any way, and the events of which the new one kept whole outputs."""
    differ = False
    kept = []
    for process in trace_file.processes(traces.old):
        counterparts = Counterparts(trace_file.read(traces.new, process))
        for old in trace_file.read(traces.old, process):
            new = counterparts.of(old.key)
            if new is None:
                differ |= old.role is Role.OBSERVATION
            elif (old.outputs, old.side_effects, old.raised) != (new.outputs, new.side_effects, new.raised):
                differ = True
                if kept_file(traces.new, process, old.key).exists():
                    kept.append((process, old.key))
    return differ, tuple(kept)


def _noise_for(traces: Traces, instructions: Instructions) -> Noise | None:
    """Perturbing only from where the runs first differ keeps the noise floor low."""
    starts: dict[str, int] = {}
    in_torch = instructions.as_written or instructions.module == ""
    for process in trace_file.processes(traces.old):
        for pair in pairs(traces, process):
            if any(each.is_repeatable for each in (*pair.outputs, *pair.side_effects)):
                old = pair.old
                written = {*old.outputs, *old.side_effects}
                has_other_inputs = any(written_name(each.name) not in written for each in pair.inputs)
                # The first difference did not come from a call, nor from another process.
                in_torch |= not starts and (old.role is Role.OBSERVATION or has_other_inputs)
                starts[process] = old.start
                break
    return Noise(starts, in_torch) if starts else None


def _places(divergences: list[Divergence]) -> set[tuple[str, Key]]:
    return {(each.pair.process, each.pair.old.key) for each in divergences}


def _is_beyond_doubt(found: Divergence) -> bool:
    value = found.value
    if value is None:
        return True
    return bool(value.elements and value.elements.is_widespread)
