"""Turns a kernel's source into Python that means what the compiler takes it to mean."""

import ast
import builtins
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic as semantic


def _assigned(value: Any) -> Any:
    """A number becomes a typed scalar when it is assigned without `: tl.constexpr`."""
    if type(value) is tl.tensor:
        return value
    if isinstance(value, tuple):
        return value if hasattr(value, "_fields") else tuple(map(_assigned, value))
    return semantic.to_tensor(value, False)


def _combined(conjunction: bool, *operands: Callable[[], Any]) -> Any:
    """Constants short-circuit, as in Python. Tensors are all evaluated and combined element by element."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != conjunction:
            return value
    if not tensors:
        return value
    masks = [mask if mask.dtype is tl.int1 else semantic.bitcast(mask, tl.int1) for mask in tensors]
    return functools.reduce(operator.and_ if conjunction else operator.or_, masks)


def _negated(value: Any) -> Any:
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def _counted(*bounds: Any, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """`range` and `tl.range` yield scalars as wide as their widest bound, which can overflow."""
    scalars = [semantic.to_tensor(bound) for bound in (*bounds, step) if bound is not None]
    dtype = functools.reduce(semantic.integer_promote_impl, [scalar.dtype for scalar in scalars], tl.int32)
    numbers = [scalar.handle.data.item() for scalar in scalars]
    if step is not None and len(bounds) == 1:
        numbers.insert(0, 0)
    return (semantic.scalar_constant(index, dtype) for index in range(*numbers))


def _extreme(python: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, name), values)
        return python(*values)

    return extreme


_RUNTIME = {
    "_assigned": _assigned,
    "_combined": _combined,
    "_negated": _negated,
    "_counted": _counted,
    "min": _extreme(builtins.min, "minimum"),
    "max": _extreme(builtins.max, "maximum"),
}


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class _AsCompiled(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("_assigned", self.visit(node.value))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _call("_combined", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()  # A device assertion, which is compiled out unless Triton is debugging.

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).split(".")[-1] == "range":
            node.iter.func = ast.Name("_counted", ast.Load())
        return node


@functools.cache
def runnable(function: Any) -> Callable[..., Any]:
    """The kernel's function, rewritten. It keeps its file and line numbers, its globals and its closure."""
    lines, first = inspect.getsourcelines(function)
    definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for parameter in definition.args.args:
        parameter.annotation = None
    scope = {name: value for name, value in _RUNTIME.items() if name not in function.__globals__}
    scope |= inspect.getclosurevars(function).nonlocals
    module = ast.parse(f"def enclose({', '.join(scope)}): return {definition.name}")
    module.body[0].body.insert(0, ast.increment_lineno(_AsCompiled().visit(definition), first - 1))  # type: ignore[attr-defined]
    made: dict[str, Any] = {}
    exec(
        compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec"),
        function.__globals__,
        made,
    )
    rewritten = made["enclose"](**scope)
    rewritten.__defaults__ = function.__defaults__
    return rewritten
