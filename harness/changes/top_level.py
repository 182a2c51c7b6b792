"""A module's top-level statements, with what each defines, uses and does when the module is imported.

Everything is read from the syntax tree, and only when it is asked for, since most statements of a large
package are never looked at. A name here is a bare word: nothing is resolved.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from harness.changes import side_effects
from harness.changes.files import Definition, is_docstring
from harness.changes.statements import Function, last_name

_WRAPPING_DECORATORS = {
    "abstractmethod", "autocast", "autotune", "cache", "cached_property", "classmethod", "compile",
    "constexpr_function", "contextmanager", "dataclass", "disable", "enable_grad", "heuristics",
    "inference_mode", "jit", "lru_cache", "no_grad", "once_differentiable", "overload", "property", "setter",
    "staticmethod", "wraps",
}  # fmt: skip
"""Those of Python, torch and Triton that keep nothing of what they are given."""
_OPERATOR_DECORATORS = {"custom_op", "triton_op"}
"""They register a function under the name in their first argument, which `torch.ops` then has."""
_OPERATOR_METHODS = {"register_autograd", "register_fake", "register_kernel", "register_vmap"}
"""Each adds a function to the custom operator that it is called on."""
LOOKUP_WORDS = frozenset({
    "__import__", "__subclasses__", "eval", "exec", "getattr", "getmembers", "globals", "import_module",
    "locals", "vars",
})  # fmt: skip
"""A statement that `computes_names` has one of these."""
_LIBRARIES = {"torch", "nn", "F", "triton", "tl", "math", "operator"}
_DOTTED_NAME = re.compile(r"[\w.:]{1,300}")


class Import(NamedTuple):
    path: str
    """With slashes. Its last part may be a name inside a module."""
    level: int
    """How many dots it starts with."""

    @property
    def library(self) -> str:
        return "" if self.level else self.path.partition("/")[0]


@dataclass(eq=False)
class TopLevelStatement:
    file: str
    node: ast.stmt
    guards: Sequence[ast.AST] = ()
    """The conditions under which it runs."""
    is_tried: bool = False
    """Whether an exception that it raises may be caught."""

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return [each for tree in (self.node, *self.guards) for each in ast.walk(tree)]

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, Definition)

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, Function)

    @property
    def alias(self) -> ast.alias | None:
        """An import of several names is a statement for each."""
        return self.node.names[0] if isinstance(self.node, ast.Import | ast.ImportFrom) else None

    @property
    def is_star_import(self) -> bool:
        return self.alias is not None and self.alias.name == "*"

    @property
    def is_for_types(self) -> bool:
        return any(last_name(each) == "TYPE_CHECKING" for each in self.guards)

    @cached_property
    def imports(self) -> list[Import]:
        """Those inside its functions too."""
        return [] if self.is_for_types else list(_imports_in(self.node))

    @cached_property
    def binds(self) -> frozenset[str]:
        if self.alias:
            return frozenset({self.alias.asname or self.alias.name.partition(".")[0]} - {"*"})
        if isinstance(self.node, Definition):
            calls = (each for each in self.node.decorator_list if isinstance(each, ast.Call))
            operators = [
                arg for each in calls if last_name(each) in _OPERATOR_DECORATORS for arg in each.args
            ]
            names = (
                str(each.value).rpartition("::")[2] for each in operators if isinstance(each, ast.Constant)
            )
            return frozenset([self.node.name, *names])
        return frozenset(["__all__"] if self.is_export_list else _bound_in(self.node))

    @cached_property
    def is_export_list(self) -> bool:
        match self.node:
            case ast.Assign(targets=[target]) | ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                return last_name(target) == "__all__"
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="__all__")))):
                return True
        return False

    @cached_property
    def strings(self) -> frozenset[str]:
        constants = (each.value for each in self.nodes if isinstance(each, ast.Constant))
        return frozenset(each for each in constants if isinstance(each, str))

    @cached_property
    def mentions(self) -> frozenset[str]:
        """Names, attributes, and strings that `getattr` or `mock.patch` could take for either."""
        if self.is_export_list:  # It decides what `import *` binds, and uses nothing.
            return frozenset()
        if isinstance(self.node, ast.Import):
            return _mentions(each for guard in self.guards for each in ast.walk(guard))
        return _mentions(self.nodes)

    @cached_property
    def code(self) -> str:
        """The same whatever its comments, docstrings and formatting."""
        return repr([self.is_tried, *(_plain(each, True) for each in (self.node, *self.guards))])

    @cached_property
    def outline(self) -> str:
        """Its code without the bodies of its functions, which is all that runs at import."""
        return repr([self.is_tried, *(_plain(each, False) for each in (self.node, *self.guards))])

    @cached_property
    def stand_ins(self) -> frozenset[str]:
        """What shows in a trace in its place. `f = partial(g, 1)` never does, and `g` stands in for it."""
        if not isinstance(self.node, Definition):
            return self.mentions
        if any(each.name == "__init__" for each in self._members):
            return frozenset()
        # An instance may run nothing but the methods of its bases.
        return _mentions(each for base in getattr(self.node, "bases", ()) for each in ast.walk(base))

    @cached_property
    def calls(self) -> frozenset[str]:
        """At import."""
        trees: list[ast.AST] = list(self.guards)
        if self.is_export_list:
            return _called(trees)
        if not self.is_definition:
            return _called([self.node, *trees])
        for member in self._members:
            trees += member.decorator_list
            if isinstance(member, ast.ClassDef):
                trees += [each for each in member.body if not isinstance(each, Definition)]
            else:
                trees.append(member.args)
        return _called(trees)

    @cached_property
    def calls_in_body(self) -> frozenset[str]:
        return _called(getattr(self.node, "body", ()))

    @cached_property
    def decorators(self) -> frozenset[str]:
        """Those that may do more than wrap."""
        found = (each for member in self._members for each in member.decorator_list if not _extends(each))
        names = {last_name(each) for each in found} - _WRAPPING_DECORATORS - _OPERATOR_DECORATORS
        return frozenset(name for name in names if not name.endswith(("custom_fwd", "custom_bwd")))

    @property
    def bases(self) -> list[ast.expr]:
        bases = getattr(self.node, "bases", ())
        return [each.value if isinstance(each, ast.Subscript) else each for each in bases]

    @property
    def hooks_subclasses(self) -> bool:
        """Whether it is a class that runs code when it, or a subclass, is defined."""
        has_hook = any(each.name == "__init_subclass__" for each in self._members)
        return has_hook or bool(getattr(self.node, "keywords", None))

    @cached_property
    def is_effect(self) -> bool:
        """Whether it is there for its effect, rather than to define a name."""
        node = self.node
        if isinstance(node, ast.ClassDef):  # As with `TABLE["name"] = forward` among its methods.
            return side_effects.stores([each for each in node.body if not isinstance(each, Definition)])
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Delete):
            targets = (each for each in self.nodes if isinstance(each, ast.Subscript | ast.Attribute))
            return any(not isinstance(each.ctx, ast.Load) for each in targets)
        if isinstance(node, ast.Expr):
            return not (self.is_export_list or _extends(node.value))
        return not (self.is_function or self.alias or isinstance(node, ast.Assert | ast.Raise))

    @cached_property
    def stores(self) -> bool:
        """Whether a call of it may keep something, as one that fills a registry does."""
        return side_effects.stores(getattr(self.node, "body", []))

    @cached_property
    def writes(self) -> frozenset[str]:
        """The global names whose objects it may change."""
        operators = {_extends(each) for each in self.nodes if isinstance(each, ast.Attribute)} - {""}
        return frozenset(side_effects.written(self.nodes) - self._locals | operators)

    @cached_property
    def computes_names(self) -> bool:
        """Whether it looks something up in a module by a name that it makes at run time."""
        unused = {each.value for each in self.nodes if isinstance(each, ast.Expr)}
        for call in (each for each in self.nodes if isinstance(each, ast.Call)):
            name = last_name(call)
            if name == "getattr":
                is_computed = len(call.args) > 1 and not isinstance(call.args[1], ast.Constant)
                if is_computed and side_effects.root_name(call.args[0]) not in self._locals | _LIBRARIES:
                    return True
            elif name == "import_module":  # With a plain variable it is most often another library's name.
                is_plain = isinstance(next(iter(call.args), None), ast.Name | ast.Constant)
                if call not in unused and (len(call.args) + len(call.keywords) > 1 or not is_plain):
                    return True
            elif name in ("locals", "vars") and self.is_definition:
                if call.args and side_effects.root_name(call.args[0]) not in self._locals:
                    return True
            elif name in ("__subclasses__", "getmembers") or (
                name in LOOKUP_WORDS and isinstance(call.func, ast.Name)
            ):
                return True
        return False

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(each.arg for each in self.nodes if isinstance(each, ast.arg))

    @cached_property
    def _locals(self) -> frozenset[str]:
        declared = {name for each in self.nodes if isinstance(each, ast.Global) for name in each.names}
        names = (each for each in self.nodes if isinstance(each, ast.Name))
        return self.parameters.union(each.id for each in names if isinstance(each.ctx, ast.Store)) - declared

    @property
    def _members(self) -> list[Definition]:
        """The definition itself, and those in a class."""
        if isinstance(self.node, ast.ClassDef):
            return [self.node, *(each for each in self.node.body if isinstance(each, Definition))]
        return [self.node] if isinstance(self.node, Function) else []


def statements_of(
    file: str, body: Sequence[ast.stmt], guards: Sequence[ast.AST] = (), is_tried: bool = False
) -> Iterator[TopLevelStatement]:
    """Those under an `if` or a `try` come one by one, each with its conditions."""
    for node in body:
        if isinstance(node, ast.If):
            if ast.unparse(node.test) != "__name__ == '__main__'":
                yield from statements_of(file, node.body, [*guards, node.test], is_tried)
            yield from statements_of(
                file, node.orelse, [*guards, ast.UnaryOp(ast.Not(), node.test)], is_tried
            )
        elif isinstance(node, ast.Try):
            yield from statements_of(file, node.body, guards, is_tried=True)
            # Whether a handler or the `else` runs depends on all that was tried.
            for handler in node.handlers:
                conditions = [*guards, *node.body, handler.type or ast.Pass()]
                yield from statements_of(file, handler.body, conditions, is_tried)
            yield from statements_of(file, node.orelse, [*guards, *node.body], is_tried)
            yield from statements_of(file, node.finalbody, guards, is_tried)
        elif isinstance(node, ast.Import):
            yield from (TopLevelStatement(file, ast.Import([each]), guards, is_tried) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield TopLevelStatement(
                    file, ast.ImportFrom(node.module, [each], node.level), guards, is_tried
                )
        elif not is_docstring(node) and not isinstance(node, ast.Pass):
            yield TopLevelStatement(file, node, guards, is_tried)


def code_of(tree: ast.Module) -> object:
    """Equal for two modules that differ only in comments, docstrings and formatting."""
    return _plain(tree, with_bodies=True)


def _plain(value: object, with_bodies: bool) -> object:
    if isinstance(value, list):
        kept = (each for each in value if not (isinstance(each, ast.stmt) and is_docstring(each)))
        return [_plain(each, with_bodies) for each in kept]
    if not isinstance(value, ast.AST):
        return repr(value)
    left_out = "body" if isinstance(value, Function) and not with_bodies else ""
    fields = (each for name, each in ast.iter_fields(value) if name != left_out)
    return type(value).__name__, *(_plain(each, with_bodies) for each in fields)


def _imports_in(node: ast.AST) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(alias.name.replace(".", "/"), 0) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            parts = [*(node.module or "").split("."), alias.name.strip("*")]
            yield Import("/".join(filter(None, parts)), node.level)
    for block in ("body", "handlers", "orelse", "finalbody", "cases"):
        for inner in getattr(node, block, ()):
            yield from _imports_in(inner)


def _bound_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, Definition):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound_in(child)


def _extends(node: ast.AST) -> str:
    """`op` for `op.register_fake`, and for a call of it."""
    match node.func if isinstance(node, ast.Call) else node:
        case ast.Attribute(value=ast.Name(id=name), attr=method) if method in _OPERATOR_METHODS:
            return "" if name == "library" else name
    return ""


def _called(trees: Iterable[ast.AST]) -> frozenset[str]:
    """A lambda's calls wait until it is called itself."""
    found = set()
    pending = list(trees)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call) and not _extends(node):
            found.add(last_name(node))
        if not isinstance(node, ast.Lambda):
            pending += ast.iter_child_nodes(node)
    return frozenset(found)


def _mentions(nodes: Iterable[ast.AST]) -> frozenset[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.alias):
            found.add(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.update(re.split("[.:]+", node.value) if _DOTTED_NAME.fullmatch(node.value) else ())
    return frozenset(found - {""})
