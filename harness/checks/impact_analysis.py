"""Which functions and classes a change can reach, read from the source of both releases.

Names are matched across the whole package, whatever module they are in. That errs towards "reached", which
costs time and never a finding.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from harness.checks.source import Definition, differing_files, is_docstring, is_packaging, parse
from harness.targets.release import Release

MOST_BYTES = 8 * 2**20
"""Of Python. Reading a larger package would take longer than the cases that it saves."""


@dataclass(frozen=True)
class _Statement:
    """One at the top of a module."""

    file: str
    binds: frozenset[str]
    mentions: frozenset[str]
    code: str
    passes_on: frozenset[str] = frozenset()
    """It never shows among what ran, as `f = partial(g, 1)` does not, so these stand in for it."""
    calls: frozenset[str] | None = None
    """For a statement that is there for its effect rather than to define a name, what it calls."""
    foreign: bool = False
    """An import of another library, whose name means that only in this file."""


class Impact:
    def __init__(self, reached: Collection[tuple[str, str]], changed: bool) -> None:
        self._reached, self._changed = reached, changed

    def spares(self, ran: Collection[str]) -> bool:
        """Whether none of these `file::function` changed, or uses anything that did, on any branch."""
        places = (name.rpartition("::") for name in ran)
        touched = any((file, function.split(".")[0]) in self._reached for file, _, function in places)
        return not self._changed or (bool(ran) and not touched)


def analyse_impact(old: Release, new: Release) -> Impact | None:
    """None if the change could reach anything."""
    if (old.package, old.module, old.dependencies) != (new.package, new.module, new.dependencies):
        return None
    differing = [name for name, _, _ in differing_files(old, new) if not is_packaging(name)]
    if not differing:
        return Impact((), changed=False)
    sides = [{name: path for name, path in r.files().items() if name.endswith(".py")} for r in (old, new)]
    size = sum(path.stat().st_size for path in sides[1].values())
    if size > MOST_BYTES or not all(name.endswith(".py") for name in differing):
        return None
    own = {name.split("/")[0].removesuffix(".py") for side in sides for name in side}
    statements: list[_Statement] = []
    changed: list[_Statement] = []
    for name in sides[0] | sides[1]:
        versions = []
        for side in sides if name in differing else sides[1:]:
            if (tree := parse(side[name]) if name in side else ast.Module([], [])) is None:
                return None
            versions.append(list(_statements(name, tree.body, own, [])))
        statements += (statement for version in versions for statement in version)
        changed += _differences(versions[0], versions[-1])
    if any(statement.calls is not None for statement in changed):
        return None
    reached = _spread(statements, changed)
    names = {name for statement in reached if not statement.foreign for name in statement.binds}
    libraries = {(each.file, name) for each in statements if each.foreign for name in each.binds}
    for effect in (statement for statement in reached if statement.calls is not None):
        # It runs changed code, or hands something changed to another library.
        if names & (effect.calls or set()) or any(
            (effect.file, name) in libraries for name in effect.mentions
        ):
            return None
    places = {(each.file, name) for each in reached for name in each.binds}
    return Impact(places | {(each.file, "<lambda>") for each in reached}, bool(changed))


def _differences(old: Sequence[_Statement], new: Sequence[_Statement]) -> list[_Statement]:
    """Order counts among the statements that define one name, and among those that have an effect."""

    def group(statement: _Statement) -> frozenset[str]:
        return statement.binds if statement.calls is None else frozenset()

    codes: dict[frozenset[str], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((old, new)):
        for statement in side:
            codes[group(statement)][index].append(statement.code)
    return [each for each in (*old, *new) if codes[group(each)][0] != codes[group(each)][1]]


def _spread(statements: Sequence[_Statement], changed: Sequence[_Statement]) -> set[_Statement]:
    users, makers = defaultdict(list), defaultdict(list)
    for statement in statements:
        for name in statement.mentions:
            users[name].append(statement)
        for name in () if statement.foreign else statement.binds:
            makers[name].append(statement)
    reached, pending = set[_Statement](), list(changed)
    while pending:
        if (statement := pending.pop()) not in reached:
            reached.add(statement)
            using = (user for name in statement.binds for user in users[name])
            pending += (user for user in using if not statement.foreign or user.file == statement.file)
            pending += (maker for name in statement.passes_on for maker in makers[name])
    return reached


def _statements(
    file: str, body: list[ast.stmt], own: set[str], guards: list[ast.AST]
) -> Iterator[_Statement]:
    """Those under an `if` or a `try` come one by one, each with its conditions."""
    for node in body:
        if isinstance(node, ast.If):
            yield from _statements(file, node.body, own, [*guards, node.test])
            yield from _statements(file, node.orelse, own, [*guards, ast.UnaryOp(ast.Not(), node.test)])
        elif isinstance(node, ast.Try):
            # Whether a handler runs depends on all that was tried.
            for part in (node.body, node.orelse, node.finalbody):
                yield from _statements(file, part, own, guards)
            for handler in node.handlers:
                tried = [*guards, *node.body, handler.type or ast.Pass()]
                yield from _statements(file, handler.body, own, tried)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imports(file, node, own, guards)
        elif not is_docstring(node) and not isinstance(node, ast.Pass):
            yield from _other(file, node, guards)


def _imports(
    file: str, node: ast.Import | ast.ImportFrom, own: set[str], guards: list[ast.AST]
) -> Iterator[_Statement]:
    origin = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
    for alias in node.names:
        foreign = origin[:1] != "." and (origin or alias.name).split(".")[0] not in own
        name = frozenset([] if foreign else [alias.name])
        binds = frozenset({alias.asname or alias.name.split(".")[0]} - {"*"})
        code = f"{origin} {alias.name} {_code(guards)}"
        # An import that renames nothing is not reached through its name, which its users mention themselves.
        mentions = (name - binds) | _mentions(guards)
        yield _Statement(file, binds, mentions, code, name, None if binds else frozenset(), foreign)


def _other(file: str, node: ast.stmt, guards: list[ast.AST]) -> Iterator[_Statement]:
    for inner in ast.walk(node):
        if isinstance(inner, Definition):
            inner.body = [each for each in inner.body if not is_docstring(each)]
    mentions, code = _mentions([node, *guards]), _code([node, *guards])
    if isinstance(node, Definition):
        shows = any(getattr(member, "name", "") == "__init__" for member in node.body)
        bases = _mentions(node.bases if isinstance(node, ast.ClassDef) and not shows else [])
        yield _Statement(file, frozenset([node.name]), mentions, code, bases)
        return
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    if names == ["__all__"]:
        return
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and len(names) == len(targets):
        yield _Statement(file, frozenset(names), mentions, code, mentions)
        return
    called = [inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    calls = frozenset(getattr(each, "id", None) or getattr(each, "attr", "") for each in called)
    stored = (
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    )
    defined = (each.name for each in ast.walk(node) if isinstance(each, Definition))
    yield _Statement(file, frozenset([*stored, *defined]), mentions, code, mentions, calls)


def _code(nodes: Sequence[ast.AST]) -> str:
    return " ".join(map(ast.dump, nodes))


def _mentions(nodes: Sequence[ast.AST]) -> frozenset[str]:
    """Names, attributes, and strings that `getattr` could take for either."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name", ast.Constant: "value"}
    found = (getattr(each, fields.get(type(each), ""), None) for node in nodes for each in ast.walk(node))
    return frozenset(name for name in found if isinstance(name, str) and name.isidentifier())
