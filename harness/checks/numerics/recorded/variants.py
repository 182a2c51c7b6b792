"""The cases of a recorded op: the calls as they were, and variants of them."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence

from harness.cases import modes, values
from harness.cases.case import AS_RECORDED, Case, InputClass
from harness.cases.layouts import GRADIENT_LAYOUTS, INPUT_LAYOUTS
from harness.cases.tensors import differentiable, input_values
from harness.checks.numerics.drawing import CaseSource
from harness.checks.numerics.execute import Executor
from harness.checks.numerics.recorded.admission import flaws_of
from harness.recording import sizes
from harness.recording.model import Sizes, invocation_of, with_invocation
from harness.recording.ops import RecordedOp, with_anything_overwritable
from harness.report.model import State
from harness.suite.loading import Suites
from harness.suite.op import Args
from harness.worker.messages import RunRequest
from harness.worker.outcome import Outcome
from harness.worker.wire import Packed

OTHER_SIZES = "other sizes"
UNEQUAL_WIDTHS = "unequal widths"
_DTYPES = ("float32", "float16", "bfloat16")
_VALUES = (values.OTHER, "all-negative values", *values.TIED)
# Milder than a suite's: nothing says how far a recorded op is meant to go.
_MAGNITUDES = {
    values.PEAKED: [(7, 9), (10, 14)],
    values.LARGER_SCALE: [(5, 7)],
    values.SMALLER_SCALE: [(-10, -5)],
    values.OFFSET: [(-8, -4), (4, 8)],
}
_SIZES_SHARE = 5
"""Times the cases of another class."""


class Variants(CaseSource):
    op: RecordedOp

    def __init__(self, suites: Suites, op: RecordedOp, seed: int, cases: int, executor: Executor) -> None:
        super().__init__(suites, op, seed, cases)
        self.executor = executor
        self.known_to_run = op.ran
        self._probed: dict[str, Args | None] = {}
        self._turn = itertools.count()
        self._last_problem = ""
        self._differentiable = {
            path for args in op.calls for path in differentiable(self.case(InputClass(), args))
        }

    def case(self, input_class: InputClass, args: Args, config: int = 0, magnitude: int = 0) -> Case:
        case = super().case(input_class, args, config, magnitude)
        return dataclasses.replace(case, dtype=input_class.dtype or invocation_of(args).dtype)

    def with_args(self, case: Case, args: Args) -> Case:
        return dataclasses.replace(case, args=args, dtype=case.input_class.dtype or invocation_of(args).dtype)

    def input_classes(self, form: str, extra_modes: Sequence[str]) -> list[InputClass]:
        classes = [InputClass()]
        classes += [InputClass(gradient=name) for name in (AS_RECORDED, *GRADIENT_LAYOUTS)]
        classes += [InputClass(inputs=name) for name in INPUT_LAYOUTS]
        classes += [InputClass(mode=mode) for mode in (modes.INTERLEAVED, *extra_modes)]
        if len(self.executor.sides) == 1:
            return classes  # With no old release, nothing could tell a fault from a variant that is invalid.
        classes += [InputClass(kind=OTHER_SIZES), InputClass(kind=UNEQUAL_WIDTHS)]
        classes += [InputClass(dtype=name) for name in _DTYPES]
        return classes + [InputClass(values=name) for name in (*_VALUES, *_MAGNITUDES)]

    def for_short_pass(self, classes: list[InputClass]) -> list[InputClass]:
        return classes[:1]

    def wanted(self, input_class: InputClass) -> int:
        if input_class.is_ordinary:
            return 10**6  # Every call.
        share = _SIZES_SHARE if input_class.kind == OTHER_SIZES else 1
        return self.cases * share * (2 if len(self.op.calls) > 2 else 1)

    def candidates(self, input_class: InputClass, wanted: int) -> Iterator[Case]:
        if input_class.is_ordinary:
            drawn = self._as_recorded(is_whole=wanted > 1)
        elif input_class.kind == OTHER_SIZES:
            drawn = self._other_sizes(2 * wanted)
        elif input_class.kind == UNEQUAL_WIDTHS:
            drawn = (each for args in self._bases(1) for each in sizes.split(args))
        else:
            drawn = self._bases(2 * wanted, lambda args: self._applies(input_class, args))
        return (self.case(input_class, args) for args in drawn)

    def across_magnitudes(self, input_class: InputClass) -> Iterator[Case]:
        chance = random.Random(self._seed(input_class.name))
        bands = _MAGNITUDES[input_class.values] * max(self.cases // 2, 1)
        for (least, most), dtype in itertools.product(bands, _DTYPES):
            for args in self._bases(1):
                factor = dtype if self._applies(InputClass(dtype=dtype), args) else ""
                yield self.case(
                    dataclasses.replace(input_class, dtype=factor),
                    args,
                    magnitude=chance.randint(least, most),
                )

    def mixtures(self, form: str, batch: int, count: int) -> list[Case]:
        chance = random.Random(self._seed(f"mix {batch}"))
        mixed = []
        for args in (
            itertools.islice(self._other_sizes(4 * count), count // 2, None, 3)
            if len(self.executor.sides) == 2
            else ()
        ):
            dtype = chance.choice(_DTYPES)
            is_strided = chance.random() < 0.4
            input_class = InputClass(
                kind=OTHER_SIZES,
                dtype=dtype if self._applies(InputClass(dtype=dtype), args) else "",
                values=chance.choice(["", values.OTHER, "all-negative values"]),
                inputs=chance.choice(["", *INPUT_LAYOUTS]) if is_strided else "",
                gradient=chance.choice(["", *GRADIENT_LAYOUTS]) if is_strided else "",
            )
            mixed.append(self.case(input_class, args))
        return mixed[:count]

    def shrink(self, start: Case, fails: Callable[[Args], bool]) -> None:
        args: Args | None = start.args
        while args:
            args = next(filter(fails, sizes.smaller(args)), None)

    def _applies(self, input_class: InputClass, args: Args) -> bool:
        invocation = invocation_of(args)
        if input_class.dtype:
            return bool(invocation.leading) and input_class.dtype != invocation.dtype
        return input_class.gradient != AS_RECORDED or bool(invocation.upstream)

    def _as_recorded(self, is_whole: bool) -> Iterator[Args]:
        """Each call as it was if that is quick, and else cut down and with one real size at a time."""
        for args in self.op.calls:
            self._last_problem = "it is too large to check here, and its sizes cannot be cut"
            is_affordable = sizes.largest(args) <= sizes.AFFORDABLE
            base = self._probe(args) if is_affordable and is_whole else self._base(args)
            if base is None:
                self.problems.append(self._last_problem)
                continue
            yield base
            if is_whole and not is_affordable:
                learnt = invocation_of(base)
                for each in sizes.with_one_real_size(args):
                    yield with_invocation(
                        each, overwrites=learnt.overwrites, results=learnt.results, flaws=learnt.flaws
                    )

    def _bases(self, count: int, suits: Callable[[Args], bool] = lambda _: True) -> Iterator[Args]:
        """The small forms of up to `count` calls. Classes take turns through the calls, so each gets some."""
        calls = [args for args in self.op.calls if suits(args)]
        for _ in range(min(count, len(calls))):
            base = self._base(calls[next(self._turn) % len(calls)])
            if base:
                yield base

    def _other_sizes(self, count: int) -> Iterator[Args]:
        chance = random.Random(self._seed(f"sizes {next(self._turn)}"))
        streams = [itertools.islice(sizes.varied(args, chance), count) for args in self._bases(3)]
        in_turn = (args for each in itertools.zip_longest(*streams) for args in each if args)
        return itertools.islice((args for args in in_turn if sizes.largest(args) <= sizes.AFFORDABLE), count)

    def _base(self, args: Args) -> Args | None:
        """The smallest form of a call that the old release takes."""
        largest = sizes.largest(args)
        for limit in (sizes.SMALL, sizes.AFFORDABLE, sizes.LAST_RESORT):
            for form in [args] if largest <= limit else sizes.cuts(args, limit):
                probed = self._probe(form)
                is_sound = probed and (form is args or not invocation_of(probed).flaws)
                if is_sound or (probed and limit == sizes.LAST_RESORT):
                    return probed
            if largest <= limit:
                break
        return None

    def _probe(self, args: Args) -> Args | None:
        """The call, with what one run shows of it. None if no release takes it."""
        case = self.case(InputClass(), with_anything_overwritable(args))
        if case.key not in self._probed:
            self._probed[case.key] = None
            request = RunRequest(Packed(case), input_values(case), None)
            # A cut is for the old release to accept. A call that was really made may need the new one.
            is_cut = invocation_of(args).sizes is Sizes.CUT
            for side in self.executor.sides[: 1 if is_cut else 2]:
                (outcome,) = self.executor.run([side], request)
                if outcome.forward.state is State.RETURNED:
                    self._probed[case.key] = self._learnt(args, outcome)
                    break
                self._last_problem = _problem(outcome, is_cut)
        return self._probed[case.key]

    def _learnt(self, args: Args, outcome: Outcome) -> Args:
        written = outcome.forward.overwritten
        results = [path for path in written if not path.startswith(("self.", "steps."))]
        if any(name.startswith("output") for name in outcome.forward.tensors):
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
