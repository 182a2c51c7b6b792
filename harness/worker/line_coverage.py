"""Collects the marks that a watchlist asks for: which changed code runs, in Python and in kernels.

It traces by itself, since it is read and cleared after every pass of every case. coverage.py would
write to its database each time, which takes longer than most cases do, and knows nothing smaller than a line.
"""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from harness.changes.marks import AT_IMPORT, NAMED_BY_KERNEL, KernelArm, Mark, Member, Span, Watchlist
from harness.common import tracing


class LineCoverage:
    def __init__(self) -> None:
        self.collect_native: Callable[[], None] = lambda: None
        """Has loaded extensions note what they have run."""
        self.follow(Path(), Watchlist(), on_gpu=False)

    def follow(self, root: Path, watchlist: Watchlist, on_gpu: bool) -> None:
        self._root = root
        self._names = {os.path.join(root, file): file for file in watchlist.files}
        """Each traced file's name in the release, by its path."""
        self._spans: dict[tuple[str, int], list[Span]] = defaultdict(list)
        for span in watchlist.spans:
            for line in range(span.start[0], span.end[0] + 1):
                self._spans[span.file, line].append(span)
        self._kernel_arms: dict[tuple[str, int], list[KernelArm]] = defaultdict(list)
        for arm in watchlist.kernel_arms:
            self._kernel_arms[arm.span.file, arm.function_line].append(arm)
        self._members = watchlist.members
        self._native_files = frozenset(watchlist.native_files)
        self._removed = {
            (os.path.join(root, each.file), f"{each.owner}.{each.name}"): each
            for each in watchlist.removed_methods
        }
        self._on_gpu = on_gpu
        self._marks: set[Mark] = set()
        self._at_import: set[Mark] = set()
        self._imports = 0
        self._marks_by_offset: dict[tuple[str, CodeType], dict[int, list[Mark]]] = {}
        self._members_by_class: dict[type, list[Member]] = {}

    @property
    def is_on(self) -> bool:
        return bool(self._names or self._removed)

    @contextlib.contextmanager
    def active(self, is_import: bool = False) -> Iterator[None]:
        if not self.is_on:
            yield
            return
        self._imports = int(is_import)
        if self._spans:  # Python 3.12 reports instructions only if some frame asked before tracing began.
            sys._getframe().f_trace_opcodes = True
        with tracing.observing(self._on_call):
            yield

    def take(self) -> list[Mark]:
        """Those since the last time, and those from imports, on which every call stands."""
        self.collect_native()
        marks = sorted(self._marks | self._at_import)
        self._marks = set()
        return marks

    def note_native(self, lines: Iterable[tuple[str, int]]) -> None:
        self._marks.update(Mark(file, line) for file, line in lines if file in self._native_files)

    def note_kernel(self, kernel: Any, lines: Iterable[tuple[str, int]], functions: Iterable[Any]) -> None:
        """`functions` are the jitted ones that the kernel names."""
        self._marks.update(Mark(self._names[path], line) for path, line in lines if path in self._names)
        for function in functions:
            code = function.fn.__code__
            file = self._names.get(code.co_filename)
            if file:
                self._marks.add(Mark(file, code.co_firstlineno, NAMED_BY_KERNEL))
                arms = self._kernel_arms.get((file, code.co_firstlineno), ())
                self._marks.update(arm.span.mark for arm in arms if _is_compiled(arm, kernel, function))

    def _on_call(self, frame: FrameType) -> tracing.Follower | None:
        code = frame.f_code
        if self._removed and (code.co_filename, code.co_qualname) in self._removed:
            self._note([self._removed[code.co_filename, code.co_qualname].called])
        file = self._names.get(code.co_filename)
        if file is None:
            return self._in_launch if self._on_gpu and code.co_qualname == "JITFunction.run" else None
        is_module = code.co_name == "<module>"
        self._imports += is_module
        members = self._members_of(frame) if self._members else []
        by_offset = self._spans_in(file, code) if self._spans else {}

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                line = frame.f_lineno
                if self._imports:
                    self._at_import.add(Mark(file, line, AT_IMPORT))
                else:
                    self._marks.add(Mark(file, line))
                if members:
                    self._note(member.read_at(file, line) for member in members)
            elif event == "opcode":
                self._note(by_offset.get(frame.f_lasti, ()))
            elif event == "return":
                self._imports -= is_module
            return trace

        if by_offset:
            frame.f_trace = trace  # Python 3.12 and later need it before the next line.
            frame.f_trace_opcodes = True
        return trace

    def _note(self, marks: Iterable[Mark]) -> None:
        (self._at_import if self._imports else self._marks).update(marks)

    def _spans_in(self, file: str, code: CodeType) -> dict[int, list[Mark]]:
        """For each instruction that lies within watched spans, their marks."""
        if (file, code) not in self._marks_by_offset:
            found = defaultdict(list)
            for index, (line, end_line, column, end_column) in enumerate(code.co_positions()):
                for span in self._spans.get((file, line or 0), ()):
                    if span.start <= (line, column or 0) and (end_line, end_column or 0) <= span.end:
                        found[2 * index].append(span.mark)
            self._marks_by_offset[file, code] = found
        return self._marks_by_offset[file, code]

    def _members_of(self, frame: FrameType) -> list[Member]:
        """The watched members that this frame's `self` or `cls` gets from their own class."""
        code = frame.f_code
        name = next(
            (each for each in ("self", "cls") if each in (*code.co_varnames[:1], *code.co_freevars)), None
        )
        receiver = frame.f_locals.get(name) if name else None
        kind = receiver if isinstance(receiver, type) else type(receiver)
        if kind not in self._members_by_class:
            self._members_by_class[kind] = [each for each in self._members if self._provides(each, kind)]
        return self._members_by_class[kind]

    def _provides(self, member: Member, kind: type) -> bool:
        for base in kind.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            if base.__qualname__ == member.owner and file == os.path.join(self._root, member.file):
                return True
            if member.name in vars(base):
                return False
        return False

    def _in_launch(self, frame: FrameType, event: str, kernel: Any) -> Any:
        if event == "return" and kernel is not None:
            from harness.device.triton.inspection import named_functions, source_lines

            self.note_kernel(kernel, source_lines(kernel), named_functions(kernel))
        return self._in_launch


def _is_compiled(arm: KernelArm, kernel: Any, function: Any) -> bool:
    """A condition on compile-time constants keeps one arm. A helper is assumed to use its kernel's names."""
    names = kernel.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items() if len(path) == 1}
    try:
        return bool(eval(arm.condition, {**function.fn.__globals__, **constants}))
    except Exception:  # It depends on a value that is known only at run time, so both arms are compiled.
        return True


COVERAGE = LineCoverage()
