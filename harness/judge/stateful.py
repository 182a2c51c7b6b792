"""Stateful ops: a case is a list of steps, and its result has one entry for each."""

import dataclasses
from collections.abc import Callable

from harness.judge.judgement import Judgement
from harness.model.states import State
from harness.suite.op import Args


def step_of(judgement: Judgement) -> int | None:
    """The index of the step that an output such as `output.3.weight` belongs to."""
    parts = judgement.output.split(".")
    if len(parts) > 1 and parts[1].isdecimal():
        return int(parts[1])
    return None


def with_steps(shown: Judgement, outputs: list[Judgement]) -> Judgement:
    """`shown`, naming its step, and with the output that is furthest out at every step."""
    furthest: dict[int, Judgement] = {}
    for judgement in outputs:
        step = step_of(judgement)
        if step is not None and (step not in furthest or judgement.excess > furthest[step].excess):
            furthest[step] = judgement
    steps = [furthest.get(step, Judgement(State.RIGHT)) for step in range(max(furthest, default=-1) + 1)]
    step = step_of(shown)
    if shown.state is State.WRONG and step is not None:
        shown = dataclasses.replace(shown, message=f"diverges at step {step + 1}: {shown.message}")
    return dataclasses.replace(shown, steps=steps)


def shorten(args: Args, program: str, fails: Callable[[Args], bool]) -> None:
    """Offer `fails` the shortest start of the program that it accepts, then that without single steps."""
    steps = list(args[program])

    def suffices(fewer: list[object]) -> bool:
        return bool(fewer) and fails({**args, program: type(args[program])(fewer)})

    for end in range(1, len(steps)):
        if suffices(steps[:end]):
            steps = steps[:end]
            break
    for index in reversed(range(len(steps) - 1)):
        fewer = steps[:index] + steps[index + 1 :]
        if suffices(fewer):
            steps = fewer
