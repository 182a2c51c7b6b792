"""Gathers functions, and whatever they name, into source that stands alone."""

import ast
import copy
import functools
import inspect
import sys
import textwrap
from types import ModuleType
from typing import Any


def _is_ours(module: str) -> bool:
    return module.startswith(("_suite_", "harness."))


class Inliner:
    def __init__(self, taken: set[str]) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        """Each after those that it needs."""
        self._names: dict[object, str] = {}
        self._taken = set(taken)

    def add(self, thing: Any, name: str | None = None) -> str:
        """Inline a function or a class, and return what it is called in the script."""
        if thing not in self._names:
            self._names[thing] = name or self._free(thing.__name__.strip("<>").replace("lambda", "function"))
            node = _definition(thing)
            node.name = self._names[thing]
            self._finish(node, sys.modules[thing.__module__])
        return self._names[thing]

    def has(self, thing: Any) -> bool:
        return thing in self._names

    def _free(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _finish(self, node: ast.stmt, home: ModuleType) -> None:
        local = {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
        for inner in ast.walk(node):
            if isinstance(inner, ast.FunctionDef):
                inner.returns = None
                # Declarations such as `@binding.op(...)` mean nothing without the harness.
                inner.decorator_list = [
                    each
                    for each in inner.decorator_list
                    if not _is_ours(type(vars(home).get(ast.unparse(each).split(".")[0])).__module__)
                ]
            elif isinstance(inner, ast.arg):
                inner.annotation = None
            elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                local.add(inner.id)
        for used in [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id in vars(home)]:
            if used.id not in local:
                used.id = self._global(used.id, home)
        self.definitions.append(ast.unparse(ast.fix_missing_locations(node)))

    def _global(self, name: str, home: ModuleType) -> str:
        value = vars(home)[name]
        if (inspect.isfunction(value) or inspect.isclass(value)) and _is_ours(value.__module__):
            return self.add(value)
        for node in _imports_and_assignments(home):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in (a for a in node.names if (a.asname or a.name.split(".")[0]) == name):
                    if isinstance(node, ast.Import):
                        self.imports.add(ast.unparse(ast.Import([alias])))
                    elif not node.level:
                        self.imports.add(ast.unparse(ast.ImportFrom(node.module, [alias], 0)))
                    else:
                        parent = home.__name__.rsplit(".", node.level)[0]
                        return self._global(alias.name, sys.modules[f"{parent}.{node.module}"])
                    return name
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _sets(node, name):
                key = (home.__name__, name)
                if key not in self._names:
                    self._names[key] = self._free(name)
                    value = copy.deepcopy(node.value)  # Its names are about to be replaced.
                    self._finish(ast.Assign([ast.Name(self._names[key], ast.Store())], value), home)
                return self._names[key]
        raise LookupError(f"{name} in {home.__name__}")


@functools.cache  # A report can have hundreds of scripts, each of which looks up dozens of names.
def _imports_and_assignments(home: ModuleType) -> list[ast.AST]:
    nodes = ast.walk(ast.parse(inspect.getsource(home)))
    return [n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)]


def _sets(node: ast.Assign | ast.AnnAssign, name: str) -> bool:
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    return node.col_offset == 0 and ast.unparse(target) == name


@functools.cache
def _source(thing: Any) -> str:
    """To find a class, `inspect` parses its whole file."""
    return textwrap.dedent(inspect.getsource(thing))


def _definition(thing: Any) -> ast.FunctionDef | ast.ClassDef:
    if getattr(thing, "__closure__", None):
        raise LookupError(f"{thing.__name__} is a closure")
    if thing.__name__ != "<lambda>":
        node = ast.parse(_source(thing)).body[0]
        assert isinstance(node, ast.FunctionDef | ast.ClassDef)
        return node
    tree = ast.parse(inspect.getsource(sys.modules[thing.__module__]))
    code = thing.__code__
    found = [n for n in ast.walk(tree) if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
    found = [
        n for n in found if tuple(arg.arg for arg in n.args.args) == code.co_varnames[: code.co_argcount]
    ]
    if len(found) != 1:
        raise LookupError("a lambda that shares its line")
    definition = ast.parse("def function(): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args = found[0].args
    definition.body = [ast.Return(found[0].body)]
    return definition
