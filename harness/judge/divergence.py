"""Where two runs of a script part, and which call began it.

Once the runs have parted, nearly everything after differs too. So a difference counts as a new one only if
the call got the very same inputs on both sides.
"""

import collections
import math
from dataclasses import dataclass, field, replace

from harness.judge import drift
from harness.judge.traces import UNKNOWN, Pair, Traces, Value, pairs
from harness.model.report import StepDifference
from harness.worker import trace_file
from harness.worker.trace_file import MAIN, VARIABLES, Event, Role, written_name

_MOST_LEADS = 64
_MOST_DIVERGENCES = 20
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


@dataclass(frozen=True)
class EarlyDifference:
    """A difference in a call that is harmless by itself, and may explain a later one."""

    event: Event
    value: Value | None = None
    words: str = ""
    """What differs, if not a value."""
    is_random: bool = False
    """Whether the releases may only have drawn other random numbers."""


@dataclass(frozen=True)
class Divergence:
    pair: Pair
    """Where the difference shows."""
    value: Value | None
    """None if the call now raises."""
    origin: EarlyDifference | None
    """None if it began outside any traced call."""
    is_doubtful: bool = False
    """Whether the value may be one that the script never set or used."""


@dataclass
class TraceComparison:
    divergences: list[Divergence] = field(default_factory=list)
    leads: list[EarlyDifference] = field(default_factory=list)
    """Those that explained nothing."""
    calls: int = 0
    values: int = 0
    """How many calls and values were compared."""
    unrepeatable: Event | None = None
    """The first event in which two runs of the old release differ by more than rounding."""
    unjudged: Event | None = None
    """The first that could not be compared for another reason."""
    steps: dict[int, StepDifference] = field(default_factory=dict)


def compare(traces: Traces) -> TraceComparison:
    comparison = TraceComparison()
    for process in trace_file.processes(traces.old):
        tracker = _Tracker(comparison)
        for pair in pairs(traces, process):
            tracker.take(pair)
        comparison.leads += tracker.leads.values()
    return comparison


class _Tracker:
    def __init__(self, comparison: TraceComparison) -> None:
        self.comparison = comparison
        self.leads: collections.OrderedDict[str, EarlyDifference] = collections.OrderedDict()
        self._affected: set[str] = set()
        """The functions and classes that have had other inputs since the runs parted, and may remember them.
        """
        self._last_origin = -1
        self._narrowed: EarlyDifference | None = None
        """A call that keeps a value in a narrower dtype, until a result shows it."""

    def take(self, pair: Pair) -> None:
        self._count(pair)
        old, new = pair.old, pair.new
        if new is None or len(self.comparison.divergences) == _MOST_DIVERGENCES:
            return
        has_parted = any(each.pair.old.step <= old.step for each in self.comparison.divergences)
        is_strict = has_parted or self.comparison.unrepeatable is not None
        draws = old.generators[0] != old.generators[1] or new.generators[0] != new.generators[1]
        parted_inputs = [each for each in pair.inputs if each.parts]
        inputs_differ = bool(pair.inputs if is_strict else parted_inputs) or (
            draws and old.generators[0] != new.generators[0]
        )
        if is_strict and inputs_differ:
            self._affected.add(_owner(old))
        begins_here = (
            old.role is not Role.OBSERVATION and not inputs_differ and _owner(old) not in self._affected
        )

        # What is written into memory that already differed, as that of `torch.empty` may, proves nothing.
        overwritten = {written_name(each.name) for each in parted_inputs}
        parted = [each for each in pair.outputs if each.parts]
        value = max((each for each in parted if each.name not in overwritten), key=_excess, default=None)
        now_raises = bool(new.raised and not old.raised and pair.is_steady)
        if begins_here:
            self._note_leads(pair, new, draws)
        elif value is None and parted and not has_parted:
            self._note(EarlyDifference(old, parted[0]))
        if value is None and not now_raises:
            self._blame_narrowing(pair)
            return
        if old.role is Role.INNER_CALL:
            if begins_here:
                self._note(
                    EarlyDifference(
                        old, value, "" if value else f"raises {new.raised}", draws and _is_other_draw(value)
                    )
                )
        elif begins_here:
            self._blame_call(pair, value, draws)
        else:
            self._blame_earlier(pair, value, parted_inputs, has_parted)

    def _blame_narrowing(self, pair: Pair) -> None:
        """Its error is one rounding, so it stays under any noise floor. It is a loss all the same."""
        moved = max((each for each in pair.outputs if each.is_repeatable), key=_excess, default=None)
        if self._narrowed and moved and pair.old.role is not Role.INNER_CALL:
            self._add(Divergence(pair, moved, self._narrowed))
            self._narrowed = None

    def _blame_call(self, pair: Pair, value: Value | None, draws: bool) -> None:
        old = pair.old
        if old.aspect == "forward" and self._last_origin > old.start:
            return  # It is around the call that began it.
        inner = [
            lead for lead in self.leads.values() if old.aspect == "forward" and lead.event.start > old.start
        ]
        own = EarlyDifference(old, value, is_random=draws and _is_other_draw(value))
        if old.aspect.startswith("backward"):
            # A gradient that adds up several edges is traced late, after those that follow from it.
            self.comparison.divergences[:] = [
                each for each in self.comparison.divergences if each.origin or each.pair.old.step != old.step
            ]
        self._add(Divergence(pair, value, next((each for each in inner if each.value), own)))

    def _blame_earlier(self, pair: Pair, value: Value | None, inputs: list[Value], has_parted: bool) -> None:
        given = {each.old for each in inputs}
        lead = next((each for each in self.leads.values() if each.value and each.value.old in given), None)
        if lead is None and (has_parted or self.comparison.unrepeatable):
            return
        lead = lead or next(reversed(self.leads.values()), None)
        # A pool hands its tasks to whichever process is free.
        if lead or pair.process == MAIN:
            self._add(
                Divergence(pair, value, lead, is_doubtful=lead is None and pair.old.aspect == VARIABLES)
            )

    def _add(self, divergence: Divergence) -> None:
        origin = divergence.origin
        if origin:
            self.leads.pop(origin.event.op, None)
            self._last_origin = max(self._last_origin, origin.event.start)
        known = {each.origin and each.origin.event.op for each in self.comparison.divergences}
        if (origin and origin.event.op) not in known:
            self.comparison.divergences.append(divergence)

    def _note_leads(self, pair: Pair, new: Event, draws: bool) -> None:
        old = pair.old
        parted = max((each for each in pair.side_effects if each.parts), key=_excess, default=None)
        written = [
            {*each.side_effects, *each.outputs} & set(map(written_name, old.inputs)) for each in (old, new)
        ]
        shared = [
            name
            for name in old.outputs
            if name in new.outputs and old.aliases.get(name) != new.aliases.get(name)
        ]
        self._narrowed = self._narrowed or _narrowing(old, new)
        if parted:
            self._note(EarlyDifference(old, parted, is_random=draws and _is_other_draw(parted)))
        elif old.raised and not new.raised:
            self._note(EarlyDifference(old, words=f"no longer raises {old.raised}"))
        elif new.raised:
            return
        elif written[0] != written[1]:
            name = min(written[0] ^ written[1])
            given = next(each for each in old.inputs if written_name(each) == name)
            self._note(
                EarlyDifference(
                    old, words=f"{'now' if name in written[1] else 'no longer'} writes to `{given}`"
                )
            )
        elif shared:
            now, before = (each.aliases.get(shared[0]) for each in (new, old))
            verb = (
                f"now shares its memory with {now}" if now else f"no longer shares its memory with {before}"
            )
            self._note(EarlyDifference(old, words=f"`{shared[0]}` {verb}"))
        elif (
            old.generators[0] == new.generators[0]
            and old.generators[1] != new.generators[1]
            and pair.is_steady
        ):
            self._note(EarlyDifference(old, words="draws another amount of random numbers", is_random=True))

    def _note(self, lead: EarlyDifference) -> None:
        self.leads.setdefault(lead.event.op, lead)
        if len(self.leads) > _MOST_LEADS:
            self.leads.popitem(last=False)

    def _count(self, pair: Pair) -> None:
        comparison = self.comparison
        old = pair.old
        if pair.varies_by_itself and pair.process == MAIN:
            comparison.unrepeatable = comparison.unrepeatable or old
        is_own_call = old.role is Role.CALL and old.aspect == "forward"
        # Which calls a model makes is up to the package that patched it. What the script observes is not.
        is_lost = (
            pair.new is None and pair.is_steady and old.role is Role.OBSERVATION and pair.process == MAIN
        )
        if is_lost or any(each.allowance is UNKNOWN for each in pair.outputs):
            comparison.unjudged = comparison.unjudged or old
        if pair.new is None or pair.varies_by_itself:
            return
        comparison.calls += is_own_call
        comparison.values += len(old.outputs.keys() & pair.new.outputs.keys())
        judged = [each for each in pair.outputs if each.allowance is not UNKNOWN]
        if pair.process == MAIN and old.op != trace_file.THE_END:
            point = comparison.steps.setdefault(old.step, StepDifference(old.step + 1, 0.0, 0.0, 0.0))
            for each in judged:
                if _excess(each) * point.allowed >= point.difference and old.role is not Role.INNER_CALL:
                    limits = (each.gap.distance, each.allowance.floor, each.allowance.distance)
                    difference, floor, allowed = (min(limit, 10.0) for limit in limits)
                    point = replace(point, difference=difference, noise=floor, allowed=allowed)
            comparison.steps[old.step] = point


def _narrowing(old: Event, new: Event) -> EarlyDifference | None:
    for name, before in old.side_effects.items():
        now = new.side_effects.get(name, before).dtype
        if _MANTISSA_BITS.get(now, math.inf) < _MANTISSA_BITS.get(before.dtype, 0):
            return EarlyDifference(old, words=f"`{name}` is now kept in {now}, and was {before.dtype}")
    return None


def _owner(event: Event) -> str:
    """The methods of a class share its state."""
    owner = event.op.rpartition(".")[0]
    return owner if owner.rpartition(".")[2][:1].isupper() else event.op


def _excess(value: Value) -> float:
    return min(value.gap.distance, 1e6) / max(value.allowance.distance, 1e-12)


def _is_other_draw(value: Value | None) -> bool:
    return value is not None and drift.could_be_other_draws(value.old, value.new)
