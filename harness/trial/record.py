"""What is kept of a trial once its tensors are gone: the results, and what the search learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.cases.case import Case
from harness.cases.option_values import Setting
from harness.changes.marks import Mark
from harness.judge.arrays import same_values
from harness.judge.judgement import Result, Topic
from harness.judge.outcomes import Results
from harness.model.states import State, Status
from harness.suite.op import ASPECTS
from harness.worker.outcome import Outcome


@dataclass(frozen=True)
class Trial:
    case: Case
    results: Results = field(default_factory=dict)
    """Empty if the case does not apply to the op, or is out of its range."""
    configs: int = 1
    emulated: bool = False
    ran: frozenset[str] = frozenset()
    kept_eager: bool = False
    flaky_sides: frozenset[int] = frozenset()
    """Those whose error changed when the case ran again, and neither rounding nor poison did it."""
    seldom_varied: frozenset[str] = frozenset()
    """As in `Observations`."""
    is_random: bool = False
    upstream: dict[str, list[int]] = field(default_factory=dict)
    """The shapes of the outputs that took a gradient."""
    marks: frozenset[Mark] = frozenset()
    """What was seen of the change in a pass with a judged result."""
    tiles: frozenset[int] = frozenset()
    returned_nothing: bool = False
    is_alike: bool = False
    """Whether the releases did the same, to the bit."""
    ran_differently: bool = False
    """Whether a judged pass gave other bits in the two, or ran other functions or tiles."""
    repeated: bool = False
    """Whether it was asked to run with the other poison too."""
    options: tuple[Setting, ...] = ()
    """Those that the binding's calls have in both releases, with their values in the old one."""
    was_too_costly: bool = False

    def status(self, topic: Topic) -> Status | None:
        return self.results[topic].status if topic in self.results else None

    @property
    def is_judged(self) -> bool:
        return any(result.is_judged for result in self.results.values())

    @property
    def has_regressed(self) -> bool:
        return any(result.status is Status.REGRESSED for result in self.results.values())

    @property
    def is_flawless(self) -> bool:
        """Whether both releases are right on every topic."""
        sides = [side for result in self.results.values() for side in result.sides]
        return self.is_judged and all(side.state is State.RIGHT for side in sides)

    @property
    def hung(self) -> bool:
        return any(side.state is State.HUNG for result in self.results.values() for side in result.sides)


def _is_judged(result: Result) -> bool:
    """Whether it could have failed. A release that refuses an invalid input says so, and could have."""
    could_fail = result.non_vacuous or result.status is Status.REGRESSED or bool(result.new.message)
    return could_fail and result.status is not Status.NOT_CHECKED


def are_alike(one: Outcome, other: Outcome) -> bool:
    pairs = ((one.of(aspect), other.of(aspect)) for aspect in ASPECTS)
    return all(
        (old.failure, old.faults) == (new.failure, new.faults) and same_values(old.tensors, new.tensors)
        for old, new in pairs
    )


def ran_alike(one: Outcome, other: Outcome) -> bool:
    """With the same results, by the same functions and tiles."""
    return (one.tiles, one.ran) == (other.tiles, other.ran) and are_alike(one, other)


def _marks(outcomes: Sequence[Outcome], aspect: str) -> list[Mark]:
    """The old release's outcome may be from a run in which it was the new one, and its lines were noted."""
    return [*outcomes[-1].of(aspect).marks, *(each for each in outcomes[0].of(aspect).marks if not each.line)]


def trial_of(case: Case, outcomes: Sequence[Outcome], results: Results) -> Trial:
    judged = {topic.aspect for topic, result in results.items() if not topic.detail and _is_judged(result)}
    return Trial(
        case,
        results,
        marks=frozenset(mark for aspect in judged for mark in _marks(outcomes, aspect)),
        tiles=frozenset(outcomes[-1].tiles),
        returned_nothing=all(
            each.forward.state is State.RETURNED and not each.forward.tensors for each in outcomes
        ),
        is_alike=are_alike(outcomes[0], outcomes[-1]),
        ran_differently=bool(judged) and not ran_alike(outcomes[0], outcomes[-1]),
        was_too_costly=any(outcome.was_too_costly for outcome in outcomes),
        options=shared_options(outcomes),
        configs=max(outcome.configs for outcome in outcomes),
        emulated=any(outcome.emulated for outcome in outcomes),
        ran=frozenset(name for outcome in outcomes for name in outcome.ran),
        kept_eager=any(outcome.kept_eager for outcome in outcomes),
        upstream={
            name: list(each.forward.tensors[name].shape) for each in outcomes for name in each.upstream
        },
    )


def shared_options(outcomes: Sequence[Outcome]) -> tuple[Setting, ...]:
    in_new = {each.option for each in outcomes[-1].options}
    return tuple(each for each in outcomes[0].options if each.option in in_new)
