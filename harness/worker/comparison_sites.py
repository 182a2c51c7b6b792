"""Finds the places in a function's source that hold one value against another.

Besides the comparison operators, those are the other ways in which code meets a limit: `min`, a clamp, a
remainder, the step of a range, the end of a slice, and a lookup by name.
"""

import ast
import functools
import itertools
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType

_BOUNDS = frozenset({
    "min", "max", "minimum", "maximum", "clamp", "clamp_", "clamp_min", "clamp_max", "clip", "lt", "le", "gt",
    "ge", "threshold", "softplus", "hardtanh",
})  # fmt: skip
_EXTENTS = frozenset({"cdiv", "range", "arange", "static_range", "split"})
_EQUALITIES = frozenset({"equal", "eq", "ne", "isclose", "allclose"})
_PURE_CALLS = frozenset({
    "len", "min", "max", "abs", "int", "float", "sum", "prod", "size", "numel", "dim", "stride",
    "element_size", "item", "cdiv", "next_power_of_2", "bit_length", "tensor", "ones_like", "full_like",
    "lower", "finfo",
})  # fmt: skip
"""An operand is evaluated a second time to be logged, so it may call only what has no effect."""
_IMPURE = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.Lambda, ast.comprehension, ast.Starred)
_UNKNOWN = ast.Constant(None)


class Relation(Enum):
    ORDER = auto()
    EXTENT = auto()
    """An order between counts or offsets, which are never a tensor's values."""
    EQUALITY = auto()
    MEMBERSHIP = auto()
    LOOKUP = auto()
    """It counts only for a text in a dictionary."""


_RELATIONS = {
    **dict.fromkeys(_BOUNDS, Relation.ORDER),
    **dict.fromkeys(_EXTENTS, Relation.EXTENT),
    **dict.fromkeys(_EQUALITIES, Relation.EQUALITY),
}
"""By the name of a function or a method."""


@dataclass(frozen=True, eq=False)
class Expression:
    code: CodeType | None
    """None if evaluating it could have an effect."""
    names: frozenset[str]
    """Of the variables and the attributes in it."""


@dataclass(frozen=True, eq=False)
class Site:
    line: int
    text: str
    """Its source, and which pair of operands in that it is."""
    relation: Relation
    left: Expression
    right: Expression


@dataclass(frozen=True, eq=False)
class ComparingStatement:
    """One statement, without those in its body."""

    node: ast.stmt
    lines: range
    sites: tuple[Site, ...]
    calls: tuple[ast.Call, ...]


@functools.cache
def statements_of(code: CodeType) -> list[ComparingStatement]:
    """In source order. None for a function whose source is not to be had, nor for a lambda."""
    function = _functions_in(code.co_filename).get((code.co_name, code.co_firstlineno))
    return list(_statements(function.body)) if function else []


@functools.cache
def expression(node: ast.expr) -> Expression:
    nodes = list(ast.walk(node))
    is_pure = not any(
        isinstance(each, _IMPURE) or (isinstance(each, ast.Call) and _name(each.func) not in _PURE_CALLS)
        for each in nodes
    )
    code = compile(ast.fix_missing_locations(ast.Expression(node)), "<operand>", "eval") if is_pure else None
    return Expression(code, frozenset(filter(None, map(_name, nodes))))


@functools.cache
def _functions_in(path: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        with tokenize.open(path) as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {
        (each.name, min((decorator.lineno for decorator in each.decorator_list), default=each.lineno)): each
        for each in functions
    }


def _statements(body: list[ast.stmt]) -> Iterator[ComparingStatement]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        own = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        inside = [each for root in own for each in ast.walk(root) if isinstance(each, ast.expr)]
        sites = tuple(
            Site(each.lineno, f"{ast.unparse(each)} #{place}", relation, expression(left), expression(right))
            for each in inside
            for place, (relation, left, right) in enumerate(_operands(each))
        )
        if isinstance(node, ast.Match):
            values = (
                each
                for case in node.cases
                for each in ast.walk(case.pattern)
                if isinstance(each, ast.MatchValue)
            )
            subject = expression(node.subject)
            sites += tuple(
                Site(
                    each.lineno,
                    f"case {ast.unparse(each)}",
                    Relation.EQUALITY,
                    subject,
                    expression(each.value),
                )
                for each in values
            )
        last_line = max((each.end_lineno or 0 for each in own), default=node.lineno)
        calls = tuple(each for each in inside if isinstance(each, ast.Call))
        yield ComparingStatement(node, range(node.lineno, last_line + 1), sites, calls)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from _statements([child] if isinstance(child, ast.stmt) else child.body)


def _operands(node: ast.expr) -> Iterator[tuple[Relation, ast.expr, ast.expr]]:
    match node:
        case ast.Compare(left, operators, comparators):
            for operator, pair in zip(operators, itertools.pairwise([left, *comparators]), strict=True):
                if isinstance(operator, ast.In | ast.NotIn):
                    yield Relation.MEMBERSHIP, *pair
                elif isinstance(operator, ast.Eq | ast.NotEq):
                    yield Relation.EQUALITY, *pair
                elif not isinstance(operator, ast.Is | ast.IsNot):
                    yield Relation.ORDER, *pair
        case ast.BinOp(left, ast.Mod() | ast.FloorDiv() | ast.BitAnd(), right):
            yield Relation.EXTENT, left, right
        case ast.Slice(lower, upper, _):
            yield from ((Relation.EXTENT, _UNKNOWN, each) for each in (lower, upper) if each)
        case ast.Subscript(table, ast.Name() | ast.Attribute() as key, ast.Load()) | ast.Call(
            ast.Attribute(table, "get"), [key, *_]
        ):
            yield Relation.LOOKUP, key, table
        case ast.Call(function, arguments, keywords) if _name(function) in _RELATIONS:
            relation = _RELATIONS[_name(function)]
            is_limit = relation is not Relation.EQUALITY  # The others' keywords are tolerances.
            if len(arguments) == 2 and not (is_limit and keywords):
                yield relation, arguments[0], arguments[1]
                return
            # The first operand may be the receiver, as in `x.clamp(max=20)`.
            subject = function.value if isinstance(function, ast.Attribute) else _UNKNOWN
            for each in (*arguments, *(keyword.value for keyword in keywords if is_limit)):
                yield relation, subject, each


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
