"""Joins recordings."""

from msgspec.structs import replace

from harness.recording import file
from harness.recording.model import Recording, with_invocation


def add(whole: Recording, part: Recording) -> None:
    """Its calls are numbered anew, after those that are there."""
    first = len(whole.calls)
    numbers = {call.number: first + index for index, call in enumerate(part.calls)}
    for index, call in enumerate(part.calls, first):
        args = with_invocation(file.args_of(call), number=index)
        whole.calls.append(replace(call, number=index, args=file.as_text(args)))
    whole.uses += [use if use.call is None else replace(use, call=numbers.get(use.call)) for use in part.uses]
    whole.programs += [
        replace(each, end=first + sum(number < each.end for number in numbers)) for each in part.programs
    ]
    whole.samples += part.samples
    whole.unrecorded += part.unrecorded
