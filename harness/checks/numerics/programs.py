"""Stateful ops: a case is a list of steps, and its result has one entry for each."""

import dataclasses
from collections.abc import Callable

from harness.checks.numerics.judge import Judgement
from harness.suite.op import Args


def step_of(judgement: Judgement) -> int | None:
    """The index of the step that an output such as `output.3.weight` belongs to."""
    index = [*judgement.output.split("."), ""][1]
    return int(index) if index.isdecimal() else None


def with_steps(shown: Judgement, each: list[Judgement]) -> Judgement:
    """`shown`, naming its step, and with the output that is furthest out at every step."""
    steps: dict[int, Judgement] = {}
    for judgement in each:
        if (step := step_of(judgement)) is not None:
            steps[step] = max(steps.get(step, judgement), judgement, key=lambda j: j.excess)
    step, message = step_of(shown), shown.message
    if shown.state == "wrong" and step is not None:
        message = f"diverges at step {step + 1}: {message}"
    course = [steps.get(step, Judgement("right")) for step in range(max(steps, default=-1) + 1)]
    return dataclasses.replace(shown, message=message, steps=course)


def shorten(args: Args, program: str, fails: Callable[[Args], bool]) -> None:
    """Offer `fails` the shortest start of the program that it accepts, then that without single steps."""
    steps = list(args[program])

    def suffices(fewer: list[object]) -> bool:
        return bool(fewer) and fails({**args, program: type(args[program])(fewer)})

    steps = next((steps[:end] for end in range(1, len(steps)) if suffices(steps[:end])), steps)
    for index in reversed(range(len(steps) - 1)):
        if suffices(fewer := steps[:index] + steps[index + 1 :]):
            steps = fewer
