"""Which of a package's lines one call runs, in Python and in its kernels."""

import contextlib
import os
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from harness.common import tracing
from harness.recording import names


@dataclass
class LineTrace:
    module: str
    code: set[object] = field(default_factory=set)
    """Lines, and the ways in which kernels were specialised."""
    functions: set[tuple[str, str]] = field(default_factory=set)
    _owned: dict[str, bool] = field(default_factory=dict)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return tracing.observing(self._on_call)

    @property
    def ran(self) -> list[str]:
        """As `file::name`."""
        top = sys.modules[self.module.partition(".")[0]]
        root = os.path.dirname(next(iter(getattr(top, "__path__", ())), None) or str(top.__file__))
        return sorted(
            f"{os.path.relpath(file, root)}::{name}" for file, name in self.functions if self._owns(file)
        )

    def _owns(self, file: str) -> bool:
        if file not in self._owned:
            self._owned[file] = names.is_in_package(self.module, file)
        return self._owned[file]

    def _on_call(self, frame: FrameType) -> tracing.Follower | None:
        code = frame.f_code
        if code.co_qualname == "JITFunction.run":
            return self._in_launch
        if not self._owns(code.co_filename):
            return None
        self.functions.add((code.co_filename, code.co_qualname))
        return self._in_package

    def _in_package(self, frame: FrameType, event: str, _: Any) -> Any:
        self.code.add((frame.f_code.co_filename, frame.f_lineno))
        return self._in_package

    def _in_launch(self, frame: FrameType, event: str, kernel: Any) -> Any:
        if event == "return" and kernel is not None:
            from harness.device.triton.inspection import source_lines

            code = frame.f_locals["self"].fn.__code__
            self.functions.add((code.co_filename, code.co_qualname))
            self.code.update(source_lines(kernel))
            # A tile of one row and a tile of several run the same lines, and not the same way.
            constants = getattr(kernel.src, "constants", {}).values()
            self.code.add((code.co_qualname, *(each > 1 for each in constants if type(each) is int)))
        return self._in_launch
