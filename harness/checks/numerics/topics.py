"""Everything that can differ between two outcomes of one case: values, faults, dtypes and defaults."""

from dataclasses import dataclass, replace

from harness.cases.tensors import TEXT, as_text
from harness.checks.numerics import status as table
from harness.checks.numerics.judge import Judgement
from harness.checks.numerics.reference import Expected
from harness.report.model import Kind, Status
from harness.report.words import listed
from harness.suite.op import Op
from harness.worker.outcome import CHANGES_SETTINGS, Outcome, Pass

VARIES = "varies from run to run"
Topic = tuple[Kind, str, str]
"""A kind, an aspect, and which fault or property of it is meant (empty for the values)."""
VALUES: Topic = ("numerics", "forward", "")


@dataclass(frozen=True)
class Result:
    status: Status
    summary: str
    old: Judgement | None
    new: Judgement
    demanding: bool = True
    warning: str = ""
    jitters: bool = False
    """Whether the old release gave other bits when the case ran again."""

    @property
    def only_bits(self) -> bool:
        """Whether both are right, and nothing but their rounding tells them apart."""
        right = self.old is not None and self.old.state == self.new.state == "right"
        return self.status == "changed" and right and not self.warning

    def given_jitter(self) -> "Result":
        """This result, once the old release is known to vary by itself."""
        if not self.only_bits:
            return replace(self, jitters=True)
        said = "right; other bits, as the old release's vary by themselves"
        return replace(self, jitters=True, status="same", summary=said)

    @property
    def alike(self) -> bool:
        """Whether nothing tells the releases apart, be they right or wrong."""
        old, new = self.old or self.new, self.new
        same = (old.state, old.message, old.error) == (new.state, new.message, new.error)
        return self.status == "same" or (same and self.status in ("pre-existing", "not-checked"))


def _result(sides: list[Judgement], same: bool, demanding: bool = True) -> Result:
    old, new = sides[0] if len(sides) == 2 else None, sides[-1]
    found = table.status(old, new, same)
    warning = "markedly less accurate, though still in tolerance" if table.less_accurate(old, new) else ""
    return Result(found, table.summary(found, old, new), old, new, demanding, warning)


def refusal(outcomes: list[Outcome]) -> Result:
    """For an invalid input any error is right."""

    def judged(half: Pass) -> Judgement:
        if half.state == "returned":
            return Judgement("wrong", "accepts an invalid input", excess=float("inf"))
        return (
            Judgement("right", "refuses it")
            if half.state in ("refused", "raised")
            else Judgement(half.state, half.message)
        )

    # A release that refuses everything would pass, so this is no coverage of the op.
    return _result([judged(outcome.forward) for outcome in outcomes], same=True, demanding=False)


def compare(
    op: Op,
    aspect: str,
    halves: list[Pass],
    sides: list[Judgement],
    expected: dict[str, Expected],
    alike: bool,
) -> dict[Topic, Result]:
    returned = any(half.state == "returned" for half in halves)
    demanding = returned and any(wanted.demanding for wanted in expected.values())
    results: dict[Topic, Result] = {("numerics", aspect, ""): _result(sides, alike, demanding)}
    # A release that never ran its kernels says nothing about whether they stay in bounds.
    if any(half.state in ("gap", "skipped") for half in halves):
        return results
    for fault in dict.fromkeys(fault for half in halves for fault in half.faults):
        if fault not in halves[-1].faults and halves[-1].state != "returned":
            continue
        touched = [
            Judgement("wrong", ", ".join(filter(None, [fault, half.faults[fault]])), excess=float("inf"))
            if fault in half.faults
            else Judgement("right", "clean")
            for half in halves
        ]
        results["numerics" if fault in (VARIES, CHANGES_SETTINGS) else "memory", aspect, fault] = _result(
            touched, same=True
        )
    if len(halves) == 2 and all(half.state == "returned" for half in halves):
        results |= _interface(op, aspect, halves[0], halves[1], expected)
    return results


def _interface(
    op: Op, aspect: str, old: Pass, new: Pass, expected: dict[str, Expected]
) -> dict[Topic, Result]:
    """What a caller can notice besides the values: the outputs' dtypes, and whose memory they are."""
    results: dict[Topic, Result] = {}
    for name, wanted in expected.items():
        if name in old.tensors and name in new.tensors and old.tensors[name].dtype != new.tensors[name].dtype:
            before, after = (str(half.tensors[name].dtype).removeprefix("torch.") for half in (old, new))
            broke = wanted.dtype.is_floating_point and old.tensors[name].dtype == wanted.dtype
            results["numerics", aspect, "dtype"] = Result(
                "regressed" if broke else "changed",
                f"`{name}` is {after} (before: {before})",
                Judgement("right", before, name),
                Judgement("wrong" if broke else "right", after, name),
            )
    if changed := sorted(path for path in {*old.aliases} ^ {*new.aliases} if path not in op.overwrites):
        shares = changed[0] in new.aliases
        results["memory", aspect, "aliasing"] = Result(
            "regressed" if shares else "changed",
            f"the result {'now' if shares else 'no longer'} shares memory with `{changed[0]}`",
            Judgement("right"),
            Judgement("wrong" if shares else "right"),
        )
    return results


def changed_texts(outcomes: list[Outcome], values: Result) -> dict[Topic, Result]:
    """Both sides can be right with other answers, if they have other options."""
    old, new = outcomes[0].forward.tensors, outcomes[-1].forward.tensors
    outputs: dict[tuple[str, str], list[str]] = {}
    for name, tensor in new.items():
        if name in old and tensor.dtype == TEXT and as_text(old[name]) != as_text(tensor):
            outputs.setdefault((as_text(old[name]), as_text(tensor)), []).append(f"`{name}`")
    if not outputs or values.status != "changed" or values.new.state != "right":
        return {}
    said = "; ".join(f"{listed(names, 2)}: {b!r} (before: {a!r})" for (a, b), names in outputs.items())
    sides = Judgement("right"), Judgement("right")
    return {VALUES: Result("changed", said[:1000], *sides, warning="it answers differently")}


def changed_defaults(outcomes: list[Outcome], values: Result) -> dict[Topic, Result]:
    """Each side was judged by its own defaults, so both can be right and still not do the same."""
    old, new = outcomes[0].defaults, outcomes[-1].defaults
    said = ", ".join(
        f"`{name}` is {new[name]!r} (before: {old[name]!r})"
        for name in new
        if name in old and old[name] != new[name]
    )
    if not said:
        return {}
    topic: Topic = VALUES if values.status in ("same", "changed") else ("numerics", "forward", "defaults")
    sides = Judgement("right"), Judgement("right")
    return {topic: Result("changed", f"by default, {said}", *sides, warning="a default changed")}
