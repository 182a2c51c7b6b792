"""Whether test code gets at the package by names that its source does not spell out."""

import ast
from collections.abc import Collection, Iterator

from harness.changes.side_effects import root_name
from harness.changes.statements import last_name
from harness.changes.top_level import TopLevelStatement

_ALWAYS = {
    "__all__", "__dict__", "__import__", "__subclasses__", "attrgetter", "getfixturevalue", "getmembers",
    "iter_modules", "methodcaller", "walk_packages",
}  # fmt: skip
_BUILT_IN = {"eval", "exec", "globals"}
_IMPORTING = {"import_module", "importorskip"}


def looks_up(
    statement: TopLevelStatement, top: str, imported: Collection[str], modules: Collection[str]
) -> bool:
    """`imported` are the names that the tests import from the package, and `modules` those of its modules.

    A module that is handed to anything counts, since any of its names may be taken from it there.
    """
    if statement.alias:
        return False
    if statement.mentions & _ALWAYS or {"sys", "modules"} <= statement.mentions:
        return True
    spelled_out: set[ast.AST] = set()
    for node in statement.nodes:
        if isinstance(node, ast.Attribute):
            spelled_out.add(node.value)
        elif isinstance(node, ast.Call):
            spelled_out.add(node.func)
            name = last_name(node)
            first, second = [*node.args, None, None][:2]
            if name in _BUILT_IN and isinstance(node.func, ast.Name):
                return True
            if name in _IMPORTING and (not isinstance(first, ast.Constant) or top in str(first.value)):
                return True
            if (
                name in ("getattr", "hasattr", "setattr", "object")
                and first
                and _is_literal(second, statement)
            ):
                spelled_out.add(first)
    names = (each for each in statement.nodes if isinstance(each, ast.Name | ast.Attribute))
    return any(
        root_name(each) in imported and last_name(each) in modules
        for each in names
        if each not in spelled_out
    )


def _is_literal(node: ast.AST | None, statement: TopLevelStatement) -> bool:
    """Whether every value that it can have is written in this statement."""
    if isinstance(node, ast.Name) and statement.is_function:
        values = list(_values_of(node.id, statement))
        return bool(values) and all(map(_is_constant, values))
    return _is_constant(node)


def _is_constant(node: ast.AST | None) -> bool:
    if isinstance(node, ast.IfExp):
        return _is_constant(node.body) and _is_constant(node.orelse)
    if isinstance(node, ast.List | ast.Tuple):
        return all(map(_is_constant, node.elts))
    return isinstance(node, ast.Constant)


def _values_of(name: str, function: TopLevelStatement) -> Iterator[ast.AST | None]:
    """What each assignment or `parametrize` gives a local variable. None where that is not known."""
    assigned = {
        target: each.value
        for each in function.nodes
        if isinstance(each, ast.Assign)
        for target in each.targets
    }
    parametrized = [
        each.args[1]
        for each in getattr(function.node, "decorator_list", ())
        if isinstance(each, ast.Call) and last_name(each) == "parametrize" and len(each.args) == 2
        if name in ast.unparse(each.args[0]).replace(",", " ").replace("'", " ").split() and not each.keywords
    ]
    for node in function.nodes:
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            yield assigned.get(node)
        elif isinstance(node, ast.arg) and node.arg == name:
            yield parametrized.pop() if parametrized else None
