"""Sees the options of the calls that a binding makes into the release, and sets one of them otherwise."""

import inspect
from collections.abc import Callable
from types import CodeType, FrameType

from harness.cases.option_values import Setting, Value, can_be_varied
from harness.suite.binding import Unsupported


class OptionWatch:
    """It works on the frames that a trace function gets, so a binding may reach the release in any way."""

    def __init__(self, owns: Callable[[str], bool], option: Setting | None) -> None:
        self.owns = owns
        self.wanted = option
        self.function = self.wanted.function if self.wanted else ""
        self.seen: list[Setting] = []
        """As the binding gave them, or left them."""

    def at_call(self, frame: FrameType) -> dict[str, Value]:
        """Returns what it set. Before Python 3.13, reading `f_locals` in the same event would undo that."""
        code = frame.f_code
        # A generator is called again each time that it resumes.
        if code.co_flags & inspect.CO_GENERATOR or not self._is_entry(frame):
            return {}
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = frame.f_locals[name]
            if can_be_varied(name, value):
                self.seen.append(Setting(code.co_qualname, name, value))
        if not self.wanted or self.function != code.co_qualname or not self._has_the_option():
            return {}
        frame.f_locals[self.wanted.name] = self.wanted.value
        return {self.wanted.name: self.wanted.value}

    def check(self) -> None:
        """A call that never had the option must not pass as a case of it."""
        if self.wanted and not self._has_the_option():
            raise Unsupported(f"its `{self.wanted.function}` has no option `{self.wanted.name}`")

    def _has_the_option(self) -> bool:
        return any(self.wanted and each.option == self.wanted.option for each in self.seen)

    def _is_entry(self, frame: FrameType) -> bool:
        """Whether it is the release's, and only the release's decorators stand between it and the binding."""
        if not self.owns(frame.f_code.co_filename):
            return False
        caller = frame.f_back
        while caller:
            if self.owns(caller.f_code.co_filename) and not _is_wrapper(caller.f_code):
                return False
            caller = caller.f_back
        return True


def _is_wrapper(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_VARARGS) and "<locals>" in code.co_qualname
