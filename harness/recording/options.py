"""A recorded call with one of its switches or named modes set otherwise."""

import copy
from collections.abc import Iterator, Sequence

from harness.cases.case import CALL
from harness.recording.model import CONSTRUCTOR, DETAILS, Sizes, with_invocation
from harness.suite.op import Args


def varied(args: Args, words: Sequence[str]) -> Iterator[Args]:
    """Those that it passes, and those that it leaves at their defaults."""
    made = args.get("self")
    has_constructor = isinstance(made, dict) and CONSTRUCTOR in made
    for in_constructor in (False, True) if has_constructor else (False,):
        given = args["self"][CONSTRUCTOR] if in_constructor else args
        details = args["self"][DETAILS] if in_constructor else args[CALL]
        for name, value in (details.get("defaults", {}) | given).items():
            others: Sequence[object] = ()
            if type(value) is bool:
                others = [not value]
            elif type(value) is str:
                others = [word for word in words if word != value]
            for other in others:
                changed = copy.deepcopy(args)
                (changed["self"][CONSTRUCTOR] if in_constructor else changed)[name] = other
                yield with_invocation(changed, sizes=Sizes.GUESSED)
