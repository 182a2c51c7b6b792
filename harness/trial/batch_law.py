"""The law that a row's result does not depend on the other rows of its batch, if it held in the old release.

Serving relies on it: a request must get the same bits whatever it is batched with. So the first rows of a
call are run again beside other values, and in smaller and larger batches, and each release is compared with
itself.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch

from harness.cases.case import Case, specs
from harness.cases.tensors import Tensors, input_values
from harness.judge.arrays import same_values
from harness.judge.judgement import Judgement, Result, values_of
from harness.judge.outcomes import Results
from harness.model.states import State, Status
from harness.recording import sizes
from harness.recording.model import Sizes
from harness.suite.op import Args
from harness.suite.tensors import Floats
from harness.trial.execute import Executor
from harness.trial.prepare import Prepared
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome
from harness.worker.wire import Packed

_LEAST_BATCH = 16
"""One row can have the same bits by chance, in any order of additions."""
_LARGER_BATCHES = (33, 257, 2049)
_VECTOR = 64
"""torch's CPU kernels compute a tensor's last few elements in another way, with other bits.

A GPU does not.
"""
_OTHER_SCALE = 64.0


class _Batch(NamedTuple):
    request: RunRequest
    rows: int
    shared_rows: int
    """How many of its first rows are to have the results that they have in the usual batch."""
    difference: str
    """From the case itself, in words."""


def rows_of(args: Args) -> int | None:
    """The size of the batch: the largest tensor's first one, if no tensor has it in another place."""
    shapes = [tuple(spec.shape) for spec in specs(args).values() if isinstance(spec, Floats)]
    largest = max(shapes, key=math.prod, default=())
    if len(largest) < 2 or 0 in largest or largest[0] not in sizes.movable(args):
        return None
    return largest[0] if all(axis == 0 for _, axis in sizes.axes_of(args, largest[0])) else None


def judge(prepared: Prepared, executor: Executor) -> Results:
    """Empty if the law does not apply: the op is random, or mixes its rows in the old release too."""
    usual, *others = _batches(prepared)
    new = executor.sides[-1]

    def results(side: int, batch: _Batch) -> Tensors:
        return _by_row(executor.run([side], batch.request)[0], batch.rows)

    def differing(side: int) -> list[_Batch] | None:
        expected = results(side, usual)
        if not expected:
            return None
        got = [(batch, results(side, batch)) for batch in others]
        found = [(batch, rows) for batch, rows in got if _differ(expected, rows, batch.shared_rows)]
        # Atomics and races give other bits from one run to the next, whatever the batch is.
        for batch, rows in [(usual, expected), found[0]] * 3 if found else ():
            if not same_values(rows, results(side, batch)):
                return None
        return [batch for batch, _ in found]

    broken = differing(new)
    if broken is None:
        return {}
    right = Judgement(State.RIGHT, "the same bits in any batch")
    old = right if len(executor.sides) == 2 else None
    if not broken:
        return {values_of("forward"): Result(Status.SAME, right.message, old, right, non_vacuous=False)}
    if old and (differing(0) != [] or not results(0, broken[0])):
        return {}
    wrong = Judgement(State.WRONG, f"a row's result changes {broken[0].difference}", excess=math.inf)
    summary = f"{wrong.message} (before: {right.message})" if old else wrong.message
    return {values_of("forward"): Result(Status.REGRESSED, summary, old, wrong)}


def _batches(prepared: Prepared) -> Iterator[_Batch]:
    """The usual one comes first."""
    case = dataclasses.replace(prepared.case, input_class=prepared.case.input_class.without("mode"))
    rows = rows_of(case.args)
    assert rows
    batched = {path: specs(case.args)[path] for path, _ in sizes.axes_of(case.args, rows)}
    lengths = [
        prepared.request.inputs[path][0].numel()
        for path, spec in batched.items()
        if len(spec.shape or ()) > 1
    ]
    last_rows = (
        0 if all(length % _VECTOR == 0 for length in lengths) else math.ceil(_VECTOR / max(min(lengths), 1))
    )
    usual = max(rows, _LEAST_BATCH + last_rows)
    shared = _LEAST_BATCH // 2

    def resized(count: int) -> Case:
        return dataclasses.replace(case, args=sizes.resized(case.args, {rows: count}, Sizes.VARIED))

    inputs = input_values(resized(usual))

    def batch(count: int, scale: float, difference: str) -> _Batch:
        others = input_values(resized(count))
        values = dict(inputs)
        for path, spec in batched.items():
            is_free = isinstance(spec, Floats) and spec.extremes and not getattr(spec, "properties", ())
            rest = others[path][shared:] * scale if is_free else others[path][shared:]
            values[path] = torch.cat([inputs[path][: min(shared, count)], rest])
        request = msgspec.structs.replace(
            prepared.request, case=Packed(resized(count)), inputs=values, upstream={}
        )
        return _Batch(request, count, min(shared, count - last_rows), difference)

    yield batch(usual, 1, "")
    yield batch(usual, _OTHER_SCALE, "with the values of the other rows")
    for count in dict.fromkeys((1 + last_rows, 4 + last_rows, *_LARGER_BATCHES)):
        if last_rows < count != usual and count * max(lengths) <= sizes.AFFORDABLE:
            yield batch(count, 1, f"between batches of {usual} and {count} rows")


def _by_row(outcome: Outcome, rows: int) -> Tensors:
    """The results that have a row for each one of the batch. None at all if the call is random or faulty."""
    if outcome.drew_random or outcome.forward.faults:
        return {}
    return {name: each for name, each in outcome.forward.tensors.items() if each.dim() and len(each) == rows}


def _differ(one: Tensors, other: Tensors, rows: int) -> bool:
    """A result that only happened to be as long as one batch is left out."""
    names = [name for name in one if name in other and one[name].shape[1:] == other[name].shape[1:]]
    return not same_values(*({name: each[name][:rows] for name in names} for each in (one, other)))
