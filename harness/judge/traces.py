"""Walks the traces of a script's runs side by side, and says of each value whether they part there."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from harness.judge import drift
from harness.judge.drift import Allowance, Discrepancy, Elementwise, NoiseFloor
from harness.model.finding import PLAIN_ERROR
from harness.worker import trace_file
from harness.worker.programs.trace.alignment import Counterparts
from harness.worker.script_messages import kept_file, load_tensors
from harness.worker.trace_file import Digest, Event, Role

_LOW_PRECISION = 0.01
_ROUNDINGS_OF_A_REPEAT = 16
"""Atomics change a result by less from one run to the next. A shuffle or a clock changes it by more."""


@dataclass(frozen=True)
class Traces:
    """Each is a run's folder. All but `new` ran on the old release."""

    old: Path
    new: Path
    repeat: Path | None = None
    perturbed: Sequence[tuple[Path, float]] = ()
    """With the number of roundings by which each was."""


@dataclass(frozen=True)
class Value:
    """One that differs between the releases."""

    name: str
    old: Digest
    new: Digest
    gap: Discrepancy
    allowance: Allowance
    is_repeatable: bool = True
    elements: Elementwise | None = None

    @property
    def parts(self) -> bool:
        is_off = self.allowance.is_exceeded_by(self.gap) or bool(self.elements and self.elements.wrong)
        return is_off and self.is_repeatable


@dataclass(frozen=True)
class Pair:
    """An event of the old run, and the same event of the new one."""

    process: str
    old: Event
    new: Event | None
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    side_effects: list[Value] = field(default_factory=list)
    is_steady: bool = True
    """Whether every other run of the old release has the event too, and ends it in the same way."""
    varies_by_itself: bool = False
    """Whether the repeat of the old run gave other outputs here, by more than rounding."""


def pairs(traces: Traces, process: str) -> Iterator[Pair]:
    walk = _Walk(traces, process)
    return map(walk.pair, trace_file.read(traces.old, process))


class _Walk:
    def __init__(self, traces: Traces, process: str) -> None:
        self._traces = traces
        self._process = process
        self._new = Counterparts(trace_file.read(traces.new, process))
        self._repeat = Counterparts(trace_file.read(traces.repeat, process)) if traces.repeat else None
        self._perturbed = [Counterparts(trace_file.read(folder, process)) for folder, _ in traces.perturbed]
        self._floors: dict[tuple[str, ...], NoiseFloor] = collections.defaultdict(NoiseFloor)
        self._repeat_drifts = False
        """Whether the repeat first differed by rounding alone, which then grows like any other."""
        self._is_unrepeatable = False

    def pair(self, old: Event) -> Pair:
        new = self._new.of(old.key)
        repeat = self._repeat.of(old.key) if self._repeat else old
        perturbed = [
            (event, roundings)
            for run, (_, roundings) in zip(self._perturbed, self._traces.perturbed, strict=True)
            if (event := run.of(old.key))
        ]
        others = [repeat, *(event for event, _ in perturbed)]
        is_steady = bool(perturbed or not self._perturbed) and all(
            each is not None and each.raised == old.raised for each in others
        )
        varies = self._varies(old, repeat)
        if new is None:
            return Pair(self._process, old, None, is_steady=is_steady, varies_by_itself=varies)
        inputs = self._values("inputs", old, new, repeat, perturbed, None)
        inputs_norm = max((each.gap.norm for each in inputs), default=0.0)
        is_call = old.role is not Role.OBSERVATION
        outputs = self._values("outputs", old, new, repeat, perturbed, inputs_norm if is_call else None)
        side_effects = self._values("side_effects", old, new, repeat, perturbed, None)
        return Pair(self._process, old, new, inputs, outputs, side_effects, is_steady, varies)

    def _varies(self, old: Event, repeat: Event | None) -> bool:
        if repeat is not None and repeat.outputs == old.outputs:
            return False
        if not (self._repeat_drifts or self._is_unrepeatable):
            shared = [
                (each, repeat.outputs[name])
                for name, each in old.outputs.items()
                if repeat and name in repeat.outputs
            ]
            # A tensor of float32 may have been computed in a lower precision.
            limit = _ROUNDINGS_OF_A_REPEAT * old.rounding
            self._repeat_drifts = bool(shared) and all(
                drift.gap(first, second).distance <= max(limit, _LOW_PRECISION if first.shape else 0)
                for first, second in shared
            )
            self._is_unrepeatable = not self._repeat_drifts
        return self._is_unrepeatable

    def _values(
        self,
        part: str,
        old: Event,
        new: Event,
        repeat: Event | None,
        perturbed: Sequence[tuple[Event, float]],
        inputs_norm: float | None,
    ) -> list[Value]:
        found = []
        for name, digest in getattr(old, part).items():
            again = getattr(repeat, part).get(name) if repeat else None
            samples = [
                Discrepancy(
                    *(each / abs(roundings) for each in drift.gap(digest, getattr(event, part)[name]))
                )
                for event, roundings in perturbed
                if name in getattr(event, part)
            ]
            is_measured = bool(samples)
            if again and not self._is_unrepeatable:
                samples.append(drift.gap(digest, again))
            floor = self._floors[old.op, old.aspect, part, name].next(samples)
            other = getattr(new, part).get(name)
            if other is None or drift.gap(digest, other) == Discrepancy():
                continue
            if drift.is_negligible(
                digest, other, [*old.inputs.values(), *old.outputs.values()], old.rounding
            ):
                continue
            allowance = drift.allowance(digest, floor, old.rounding, inputs_norm)
            if not is_measured:
                # The perturbed runs did not get this far. Only a plain error on the same inputs counts.
                is_local = old.role is not Role.OBSERVATION and old.inputs == new.inputs
                allowance = (
                    Allowance(0.0, max(allowance.distance, PLAIN_ERROR), math.inf) if is_local else UNKNOWN
                )
            is_repeatable = not self._is_unrepeatable or again == digest
            elements = self._elements(old, name) if part == "outputs" and old.inputs == new.inputs else None
            found.append(
                Value(name, digest, other, drift.gap(digest, other), allowance, is_repeatable, elements)
            )
        return found

    def _elements(self, event: Event, name: str) -> Elementwise | None:
        def whole(folder: Path | None) -> torch.Tensor | None:
            return load_tensors(kept_file(folder, self._process, event.key)).get(name) if folder else None

        if self._repeat_drifts or (new := whole(self._traces.new)) is None:
            return None
        old = whole(self._traces.repeat)
        perturbed = [
            (each, size) for folder, size in self._traces.perturbed if (each := whole(folder)) is not None
        ]
        return None if old is None else drift.by_element(old, new, perturbed, event.rounding)


UNKNOWN = Allowance(math.inf, math.inf, math.inf)
"""For a value whose noise floor could not be measured."""
