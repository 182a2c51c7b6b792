"""Logs the operands of the comparisons in one call, from which the search learns its thresholds.

Python shows a tracer no operands, so they are evaluated again in the frame, just before their statement runs.
A kernel's are evaluated as it is launched, from its scalar arguments, and so a GPU gives the same log as the
CPU device does. An operand that only the running kernel knows, such as a loaded value, is logged as unknown.
"""

import ast
import contextlib
import inspect
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from harness.common import tracing
from harness.worker.comparison_sites import Expression, Relation, Site, expression, statements_of
from harness.worker.outcome import LoggedComparison

_MOST_MEMBERS = 16
_MOST_VISITS = 4
"""Of one site, or launches of one kernel. Later turns of a loop seldom bring another threshold."""
_MOST_DEPTH = 4
_NOT_KNOWN = object()


class ComparisonLog:
    def __init__(self, root: Path, owns: Callable[[str], bool]) -> None:
        self._root = os.path.join(root, "")
        self._owns = owns
        self._logged: dict[LoggedComparison, None] = {}
        self._visits: dict[object, int] = {}

    def active(self) -> contextlib.AbstractContextManager[None]:
        return tracing.observing(self._on_call)

    def take(self) -> list[LoggedComparison]:
        """Those since the last time, in the order in which they were made."""
        logged = list(self._logged)
        self._logged = {}
        self._visits = {}
        return logged

    def add(
        self,
        function: str,
        line: int,
        text: str,
        left: Any,
        right: Any,
        is_equality: bool,
        is_of_values: bool,
    ) -> None:
        """One that a CUDA kernel made."""
        operands = (_scalar(left), _scalar(right))
        if operands != (None, None):
            self._logged[LoggedComparison(function, line, text, *operands, is_equality, is_of_values)] = None

    def _on_call(self, frame: FrameType) -> tracing.Follower | None:
        code = frame.f_code
        if code.co_qualname == "JITFunction.run":
            launch = frame.f_locals
            self._log_launch(launch["self"], launch["args"], launch["kwargs"])
        return self._in_function if self._owns(code.co_filename) and statements_of(code) else None

    def _in_function(self, frame: FrameType, event: str, _: Any) -> Any:
        for statement in statements_of(frame.f_code):
            for site in statement.sites:
                # At the end come the branches that were not taken, whose limits lead to them.
                is_due = frame.f_lineno in statement.lines if event == "line" else site not in self._visits
                if is_due and event != "exception" and self.may_visit(site):
                    left, right = (
                        _value(each, frame.f_globals, frame.f_locals) for each in (site.left, site.right)
                    )
                    unknown = (
                        each
                        for each, found in ((site.left, left), (site.right, right))
                        if not isinstance(found, int)
                    )
                    is_of_values = any(
                        _has_floats(frame.f_locals.get(name)) for each in unknown for name in each.names
                    )
                    self._log(frame.f_code, site, left, right, is_of_values)
        return self._in_function

    def may_visit(self, place: object) -> bool:
        self._visits[place] = self._visits.get(place, 0) + 1
        return self._visits[place] <= _MOST_VISITS

    def _log_launch(self, kernel: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        if self.may_visit(kernel.fn.__code__):
            given = dict(zip(kernel.arg_names, arguments, strict=False)) | dict(options)
            floats = {name for name, each in given.items() if _has_floats(each)}
            scalars = {name: each for name, each in given.items() if not hasattr(each, "data_ptr")}
            self._log_kernel(kernel.fn, dict.fromkeys(given, _NOT_KNOWN) | scalars, floats, depth=0)

    def _log_kernel(self, function: Any, arguments: dict[str, Any], loaded: set[str], depth: int) -> None:
        """Goes through its statements once, in order.

        `loaded` are the names that lead to a tensor's floats.
        """
        if depth > _MOST_DEPTH or not self._owns(function.__code__.co_filename):
            return
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        known = defaults | arguments
        loaded = set(loaded)

        def value(each: Expression) -> Any:
            return _value(each, function.__globals__, known)

        for statement in statements_of(function.__code__):
            for site in statement.sites:
                is_of_values = not loaded.isdisjoint(site.left.names | site.right.names)
                self._log(function.__code__, site, value(site.left), value(site.right), is_of_values)
            for call in statement.calls:
                helper = value(expression(call.func))
                if hasattr(helper, "arg_names") and inspect.isfunction(getattr(helper, "fn", None)):
                    nodes = dict(zip(helper.arg_names, call.args, strict=False)) | {
                        each.arg: each.value for each in call.keywords if each.arg
                    }
                    passed = {name: expression(node) for name, node in nodes.items()}
                    from_tensors = {name for name, each in passed.items() if each.names & loaded}
                    self._log_kernel(
                        helper.fn,
                        {name: value(each) for name, each in passed.items()},
                        from_tensors,
                        depth + 1,
                    )
            node = statement.node
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                source = expression(node.iter if isinstance(node, ast.For) else node.value or target)
                is_plain = isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(target, ast.Name)
                names = [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]
                known |= dict.fromkeys(names, value(source) if is_plain else _NOT_KNOWN)
                loaded.update(names if source.names & loaded else ())

    def _log(self, code: CodeType, site: Site, left: Any, right: Any, is_of_values: bool) -> None:
        others = [right]
        if site.relation is Relation.LOOKUP and not (isinstance(left, str) and isinstance(right, Mapping)):
            return
        if site.relation in (Relation.MEMBERSHIP, Relation.LOOKUP):
            others = (
                list(right)[:_MOST_MEMBERS]
                if isinstance(right, tuple | list | Mapping | set | frozenset)
                else []
            )
        function = f"{code.co_filename.removeprefix(self._root)}::{code.co_qualname}"
        is_equality = site.relation not in (Relation.ORDER, Relation.EXTENT)
        is_of_values &= site.relation is not Relation.EXTENT
        for other in others:
            operands = (_scalar(left), _scalar(other))
            if operands != (None, None) and (
                is_equality or not any(isinstance(each, str) for each in operands)
            ):
                self._logged[
                    LoggedComparison(function, site.line, site.text, *operands, is_equality, is_of_values)
                ] = None


def _value(each: Expression, in_module: dict[str, Any], in_function: Mapping[str, Any]) -> Any:
    if each.code is None:
        return _NOT_KNOWN
    try:
        with torch.no_grad():
            return eval(each.code, in_module, in_function)
    except Exception:  # A name that is not set yet, or arithmetic on what is not known.
        return _NOT_KNOWN


def _has_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _scalar(value: Any) -> int | float | str | None:
    if type(value).__name__ == "constexpr":
        value = value.value
    if type(value) is torch.Tensor and value.is_floating_point() and value.numel() and not value.is_meta:
        least, most = map(float, value.detach().float().aminmax())
        value = least if least == most else None  # A tensor that is filled with a number stands for it.
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is int:
        return value if abs(value) < 2**63 else None
    if type(value) is float:
        return value if math.isfinite(value) else None
    return value if type(value) is str and len(value) <= 100 and value.isprintable() else None
