"""The seeds of a recorded op: its calls as they were, and cut down to a size that is quick to vary."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from harness.cases import values
from harness.cases.case import Case, Validity
from harness.cases.input_class import AS_RECORDED, OTHER_SIZES, InputClass
from harness.cases.tensors import differentiable, input_values
from harness.judge.admission import AT_ANY_SIZE, flaws_of
from harness.model.states import State
from harness.recording import separation, sizes
from harness.recording.model import Sizes, invocation_of, with_invocation
from harness.recording.ops import RecordedOp, with_anything_overwritable
from harness.search.seeds.base import Seeds, Suits
from harness.suite.loading import Suites
from harness.suite.op import Args
from harness.trial.execute import Executor
from harness.trial.prepare import applies
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome
from harness.worker.wire import Packed

_MOST_RESIZED = 3
_BY_SIZES = {
    Sizes.RECORDED: Validity.ALWAYS,
    Sizes.CUT: Validity.ALWAYS,
    Sizes.VARIED: Validity.IF_OLD_IS_SOUND,
    Sizes.GUESSED: Validity.UNKNOWN,
    Sizes.APART: Validity.UNLIKELY,  # An op for square matrices may leave it to torch to refuse others.
}
_SECONDS_OF_A_CALL = 30.0
"""Of processor time, for a first call that compiles all of its kernels."""
_DTYPES = ("float32", "float16", "bfloat16")
_VALUES = (values.OTHER, values.SLOW_DECAY, "all-negative values", *values.TIED)
_IN_BFLOAT16 = (values.TINY_GRADIENTS, values.MIXED_SIZES)
# Milder than a suite's: nothing says how far a recorded op is meant to go.
_MAGNITUDES = {
    values.PEAKED: [(7, 9), (10, 14)],
    values.LARGER_SCALE: [(5, 7)],
    values.SMALLER_SCALE: [(-10, -5)],
    values.OFFSET: [(-8, -7), (7, 8)],  # Past where exp() leaves the range of float32.
}
_PAST_FLOAT16 = {values.LARGER_SCALE: (17, 18), values.SMALLER_SCALE: (-28, -27)}
"""bfloat16 is chosen for its range, which a conversion to float16 on the way loses."""
_WORK_OF_A_CALL = 1e9
"""In the CPU device's measure: about half a second."""
_ALLOWANCES = (
    (sizes.SMALL, 2e8),
    (sizes.SMALL // 16, 2e8),
    (sizes.SMALL, 2e9),
    (sizes.AFFORDABLE, 2e9),
    (sizes.LAST_RESORT, 2e10),
)
"""The elements of a tensor and the work of a call that is varied, from the most wanted."""


class RecordedSeeds(Seeds):
    op: RecordedOp
    has_gradients_of_its_own = True

    def __init__(self, suites: Suites, op: RecordedOp, seed: int, cases: int, executor: Executor) -> None:
        super().__init__(suites, op, seed, cases)
        self.executor = executor
        self.known_to_run = op.ran
        self.dtypes = _DTYPES
        has_bfloat16 = any(invocation_of(args).dtype == "bfloat16" for args in op.calls)
        self.value_classes = [
            *(InputClass(values=name, dtype="" if has_bfloat16 else "bfloat16") for name in _IN_BFLOAT16),
            *(InputClass(values=name) for name in _VALUES),
        ]
        self.magnitude_classes = list(_MAGNITUDES)
        self._probed: dict[str, Args | None] = {}
        self._too_much: dict[str, float] = {}
        self._turn = itertools.count()
        self._last_problem = ""
        self._differentiable = {
            path for args in op.calls for path in differentiable(self.case(InputClass(), args))
        }

    def case(self, input_class: InputClass, args: Args, validity: Validity = Validity.ALWAYS) -> Case:
        invocation = invocation_of(args)
        case = super().case(input_class, args, max(validity, _BY_SIZES[invocation.sizes]))
        return dataclasses.replace(case, dtype=input_class.dtype or invocation.dtype)

    def validity_of(self, input_class: InputClass) -> Validity:
        """A call that was made promises nothing of other dtypes, and still less of other values."""
        if input_class.values:
            return Validity.UNKNOWN
        return Validity.IF_OLD_IS_SOUND if input_class.dtype or input_class.kind else Validity.ALWAYS

    def wanted(self, input_class: InputClass, share: int) -> int:
        if input_class.is_ordinary:
            return 10**6  # Every call.
        return self.cases * share * (2 if len(self.op.calls) > 2 else 1)

    def candidates(self, input_class: InputClass, wanted: int, suits: Suits | None = None) -> Iterator[Args]:
        if input_class.is_ordinary:
            return self._as_recorded(is_whole=wanted > 1)
        return self._bases(2 * wanted, suits or (lambda args: self.takes(input_class, args)))

    def resizable(self) -> list[Args]:
        """The smallest call that has both rows and a width, if any has, and the same with its sizes apart."""
        bases = map(self._base, sorted(self.op.calls, key=sizes.ease)[:_MOST_RESIZED])
        base = next((base for base in bases if base and sizes.movable(base)), None)
        if base is None or self.op.program:
            return [base] if base else []
        return [base, *separation.pulled_apart(base, self.probed)[:1]]

    def fresh(self, batch: int, count: int) -> Iterator[Case]:
        """The calls at random sizes."""
        chance = self.chance(f"fresh {batch}")
        resized = [args for base in self._bases(3) for args in sizes.varied(base, chance, count)]
        return (
            self.case(InputClass(OTHER_SIZES), args)
            for args in chance.sample(resized, min(count, len(resized)))
        )

    def magnitudes(self, value_class: str) -> list[tuple[str, int]]:
        chance = self.chance(value_class)
        bands = list(itertools.product(_MAGNITUDES[value_class] * max(self.cases // 2, 1), _DTYPES))
        if value_class in _PAST_FLOAT16:
            bands.append((_PAST_FLOAT16[value_class], "bfloat16"))
        return [(dtype, chance.randint(*band)) for band, dtype in bands]

    def takes(self, input_class: InputClass, args: Args) -> bool:
        invocation = invocation_of(args)
        if input_class.dtype and (not invocation.leading or input_class.dtype == invocation.dtype):
            return False
        if input_class.values in _IN_BFLOAT16 and (input_class.dtype or invocation.dtype) != "bfloat16":
            return False
        if input_class.gradient == AS_RECORDED and not invocation.upstream:
            return False
        case = self.case(input_class, args)
        return applies(self.op.for_case(case), case)

    def probed(self, args: Args) -> Args | None:
        """The old release must take them, with no flaw that a valid call could not have."""
        allowed = AT_ANY_SIZE.intersection(invocation_of(args).flaws)
        probed = self._probe(args, _WORK_OF_A_CALL)
        return probed if probed and allowed.issuperset(invocation_of(probed).flaws) else None

    def shrink(self, start: Case, fails: Callable[[Args], bool]) -> None:
        args: Args | None = start.args
        while args:
            args = next(filter(fails, sizes.smaller(args)), None)

    def shrink_trials(self, is_first: bool) -> int:
        """With no oracle, each takes dozens of runs."""
        return 12 if is_first else 2

    def _as_recorded(self, is_whole: bool) -> Iterator[Args]:
        """Each call as it was if that is quick, and else cut down and with one real size at a time."""
        for args in self.op.calls:
            self._last_problem = "it is too large to check here, and its sizes cannot be cut"
            whole = None
            if is_whole and sizes.largest(args) <= sizes.AFFORDABLE:
                whole = self._probe(args, _WORK_OF_A_CALL)
            base = whole or self._base(args)
            if base is None:
                self.problems.append(self._last_problem)
                continue
            yield base
            if is_whole and invocation_of(base).sizes is Sizes.CUT:
                probed = (self._probe(each, _WORK_OF_A_CALL) for each in sizes.with_one_real_size(args))
                yield from (with_invocation(each, flaws=invocation_of(base).flaws) for each in probed if each)

    def _bases(self, count: int, suits: Suits = lambda _: True) -> Iterator[Args]:
        """The small forms of up to `count` calls. Classes take turns through the calls, so each gets some."""
        calls = [args for args in self.op.calls if suits(args)]
        for _ in range(min(count, len(calls))):
            base = self._base(calls[next(self._turn) % len(calls)])
            if base:
                yield base

    def _base(self, args: Args) -> Args | None:
        """The form of a call that is varied: one that is quick, and that the old release takes."""
        for elements, work in _ALLOWANCES:
            for form in [args] if sizes.largest(args) <= elements else sizes.cuts(args, elements):
                probed = self._probe(form, work)
                if probed is None:
                    continue
                # A flaw may mean that the cut is invalid, until no other way is left.
                is_last = (elements, work) == _ALLOWANCES[-1]
                if form is args or is_last or set(invocation_of(probed).flaws) <= AT_ANY_SIZE:
                    return probed
        return None

    def _probe(self, args: Args, most_work: float) -> Args | None:
        """The call, with what one run shows of it. None if no release takes it, or it is too much work."""
        case = self.case(InputClass(), with_anything_overwritable(args))
        key = case.key
        if key in self._probed or most_work <= self._too_much.get(key, 0):
            return self._probed.get(key)
        request = RunRequest(
            Packed(case), input_values(case), None, most_work=most_work, most_seconds=_SECONDS_OF_A_CALL
        )
        # A cut is for the old release to accept. A call that was really made may need the new one.
        is_cut = invocation_of(args).sizes is not Sizes.RECORDED
        for side in self.executor.sides[: 1 if is_cut else 2]:
            (outcome,) = self.executor.run([side], request)
            if outcome.was_too_costly:
                self._too_much[key] = most_work
                return None
            if outcome.forward.state is State.RETURNED:
                self._probed[key] = self._learnt(args, outcome)
                return self._probed[key]
            self._last_problem = _problem(outcome, is_cut)
        self._probed[key] = None
        return None

    def _learnt(self, args: Args, outcome: Outcome) -> Args:
        written = outcome.forward.overwritten
        results = [path for path in written if not path.startswith(("self.", "steps."))]
        if any(name.partition(".")[0] == "output" for name in outcome.forward.tensors):
            # Beside a result of its own, an activation that it writes to is scratch space.
            scratch = {invocation_of(args).leading, *self._differentiable}
            results = [path for path in results if path not in scratch]
        flaws = flaws_of(outcome, "backward") | flaws_of(outcome, "forward")
        overwrites = [*written, *outcome.backward.overwritten]
        return with_invocation(args, overwrites=overwrites, results=results, flaws=sorted(flaws))


def _problem(outcome: Outcome, is_cut: bool) -> str:
    assert outcome.forward.failure
    if outcome.forward.state is State.GAP:
        return outcome.forward.failure.message
    what = (
        "is too large to check here, and fails at smaller sizes" if is_cut else "fails when it is made again"
    )
    return f"the call {what}: {outcome.forward.failure.message}"
