"""Finds statements that still use a name which the new release removed, renamed or moved.

Python looks a name up only when its statement runs, so such code imports cleanly and does not show in a diff.
"""

import ast
from collections.abc import Collection, Iterator

from harness.changes.diff import Diff
from harness.changes.files import MODULE_LEVEL
from harness.changes.package import RECEIVERS, PackageSource, Referent, scope_of
from harness.changes.statements import Statement


def users_of_lost_names(diff: Diff) -> Iterator[Statement]:
    """Statements of the new release."""
    words: set[str] = set()
    for file in diff.files:
        before = diff.old.module(file)
        after = diff.new.module(file)
        if before and after is None:
            words.add(file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
        for name in before.bindings if before else ():
            if diff.new.resolve(file, name):
                continue
            referent = diff.old.resolve(file, name)
            if referent and referent.file:
                words.add(name)
            elif after:  # Another library's name, which other modules import for themselves.
                yield from _dangling(diff, after.mentions.get(name, []))
    for word in sorted(words):
        yield from _dangling(diff, list(diff.new.mentions(word)))


def _dangling(diff: Diff, mentions: Collection[tuple[Statement, ast.AST]]) -> Iterator[Statement]:
    old, new = diff.old, diff.new
    for statement, node in mentions:
        if statement.node is statement.function:
            continue  # A signature is evaluated at import, or holds only a hint.
        if isinstance(node, ast.Name):
            is_global = not new.is_local(statement, node.id)
            if (
                is_global
                and old.resolve(statement.file, node.id)
                and not new.resolve(statement.file, node.id)
            ):
                yield statement
            continue
        now = new.imported_by(statement) if statement.alias else new.evaluate(statement, node)
        if now and not now.file and _was_defined(old, now.name):
            yield statement


def _was_defined(package: PackageSource, dotted: str) -> bool:
    top, *path = dotted.split(".")
    referent = package.module_named(top)
    for name in path:
        referent = package.attribute(referent, name)
    return bool(referent.file)


def callers_of_lost_method(package: PackageSource, owner: Referent, name: str) -> Iterator[Statement]:
    """Those that ask `self` for a method which no related class defines or assigns any more."""
    family = package.relatives(owner)
    for each in family:
        module = package.module(each.file)
        if module and f"{each.name}.{name}" in module.by_symbol:
            return
    callers = []
    for statement, node in package.mentions(name):
        scope = statement.symbol.rpartition(".")[0] if statement.function else scope_of(statement)
        if scope == MODULE_LEVEL or Referent(statement.file, scope) not in family:
            continue
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in RECEIVERS:
            callers.append(statement)
    yield from callers
