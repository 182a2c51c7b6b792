"""Which statements a new release added or removed. Code that only moved, even to another file, is no edit."""

import ast
import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.changes.files import MODULE_LEVEL
from harness.changes.package import PackageSource, Referent, bound_names
from harness.changes.statements import Statement


@dataclass
class Edit:
    """What happened to one function, one class, or the top level of one module."""

    file: str
    symbol: str
    """As the new release has them, or would."""
    before: Sequence[Statement]
    after: Sequence[Statement]
    """All of its statements in each release."""
    added: list[Statement] = field(default_factory=list)
    removed: list[Statement] = field(default_factory=list)
    gaps: list[Statement] = field(default_factory=list)
    """Statements of the new release that stand where others were taken out."""


class _Definition(NamedTuple):
    body: str
    """Empty for a constant."""
    neighbours: frozenset[str]
    """All the names that its module defines. Several modules that move at once may each have a `BLOCK`."""


class Diff:
    def __init__(self, old: PackageSource, new: PackageSource, files: Collection[str]) -> None:
        """`files` are those that differ."""
        self.old = old
        self.new = new
        self.files = [file for file in files if file not in new.paths or new.module(file)]
        self._moves = self._find_moves()
        self.edits = self._find_edits()

    def now_called(self, old: Referent | None) -> Referent | None:
        """Where something of the old release is in the new one."""
        if old is None:
            return None
        top, dot, rest = old.name.partition(".")
        moved = self._moves.get(Referent(old.file, top))
        return Referent(moved.file, moved.name + dot + rest) if moved else old

    @property
    def moved_folders(self) -> set[tuple[str, str]]:
        """The old and the new folder of each module that moved as a whole."""
        return {
            (source.file.rpartition("/")[0], destination.file.rpartition("/")[0])
            for source, destination in self._moves.items()
            if not source.name
        }

    def _find_moves(self) -> dict[Referent, Referent]:
        """A definition moved if it left one file, and another gained one of its name or with its body."""
        before, after = (_definitions(package, self.files) for package in (self.old, self.new))
        gone = [each for each in before if each not in after]
        arrived = [each for each in after if each not in before]
        moves: dict[Referent, Referent] = {}
        likenesses: list[Callable[[Referent, _Definition], object]] = [
            lambda referent, definition: (referent.name, definition),
            lambda referent, definition: (referent.name, definition.neighbours),
            lambda referent, definition: (referent.name, definition.body),
            lambda referent, _: referent.name,
            lambda referent, definition: definition.body or referent,
        ]
        for likeness in likenesses:
            taken = set(moves.values())
            candidates = defaultdict(list)
            for each in reversed(arrived):
                if each not in taken:
                    candidates[likeness(each, after[each])].append(each)
            for each in gone:
                alike = candidates[likeness(each, before[each])]
                if alike and each not in moves:
                    moves[each] = alike.pop()
        for source, destination in list(moves.items()):
            if source.file not in self.new.paths:  # The whole module moved.
                moves.setdefault(Referent(source.file, ""), Referent(destination.file, ""))
        return moves

    def _find_edits(self) -> list[Edit]:
        before: dict[Referent, list[Statement]] = defaultdict(list)
        after: dict[Referent, list[Statement]] = defaultdict(list)
        for file in self.files:
            for symbol, statements in _symbols(self.old, file):
                place = self.now_called(Referent(file, symbol))
                assert place
                before[place] += statements
            for symbol, statements in _symbols(self.new, file):
                after[Referent(file, symbol)] += statements
        edits = [self._compare(place, before[place], after[place]) for place in list(after | before)]
        self._cancel_moved_statements([edit for edit in edits if edit.symbol == MODULE_LEVEL])
        return [edit for edit in edits if edit.added or edit.removed]

    def _compare(self, place: Referent, before: list[Statement], after: list[Statement]) -> Edit:
        edit = Edit(place.file, place.name, before, after)
        has_moved = bool(before) and before[0].file != place.file
        old_keys = [self._key(self.old, each, has_moved) for each in before]
        new_keys = [self._key(self.new, each, has_moved) for each in after]
        if old_keys == new_keys:
            return edit
        for kind, first, last, start, end in difflib.SequenceMatcher(None, old_keys, new_keys).get_opcodes():
            if kind == "replace" and last - first == end - start:
                for old, new in zip(before[first:last], after[start:end], strict=True):
                    if not self._is_respelled(old, new):
                        edit.removed.append(old)
                        edit.added.append(new)
            elif kind != "equal":
                edit.removed += before[first:last]
                edit.added += after[start:end]
            if kind == "delete" and after:
                # Of its two neighbours, the one in its own block runs exactly when it would have.
                neighbours = [*after[start : start + 1], *after[max(start - 1, 0) : start]]
                in_block = (each for each in neighbours if each.block == before[first].block)
                edit.gaps.append(next(in_block, neighbours[0]))
        return edit

    def _is_respelled(self, old: Statement, new: Statement) -> bool:
        """Whether only the way to a name changed, as from `a.f(x)` to `b.f(x)` once a.py is b.py."""

        def refers_to(package: PackageSource, statement: Statement, node: ast.AST) -> object:
            referent = package.evaluate(statement, node)
            referent = self.now_called(referent) if package is self.old else referent
            # `settings.FLAG` sees a later assignment, and an imported `FLAG` does not.
            return referent and (referent, bool(referent.file) and isinstance(node, ast.Attribute))

        if old.alias or new.alias or old.block != new.block:
            return False
        before = old.meaning(lambda node: refers_to(self.old, old, node))
        return before == new.meaning(lambda node: refers_to(self.new, new, node))

    def _is_plain_constant(self, statement: Statement) -> bool:
        """Whether it is a name's only value, and a literal, so that its place does not matter."""
        module = self.new.module(statement.file)
        names = bound_names(statement)
        if not (module and isinstance(statement.node, ast.Assign) and len(names) == 1) or statement.parent:
            return False
        reads = any(isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load) for each in statement.nodes)
        return not reads and len(module.bindings.get(names[0], ())) == 1

    def _cancel_moved_statements(self, edits: list[Edit]) -> None:
        """At the top level of a module, a statement that left one file for another is no edit."""
        removed = [
            (edit, Counter(self._key(self.old, each, True) for each in edit.removed)) for edit in edits
        ]
        added = [(edit, Counter(self._key(self.new, each, True) for each in edit.added)) for edit in edits]
        removed_anywhere = Counter(key for _, keys in removed for key in keys.elements())
        added_anywhere = Counter(key for _, keys in added for key in keys.elements())
        for (edit, removed_here), (_, added_here) in zip(removed, added, strict=True):
            kept = []
            for statement in edit.added:
                key = self._key(self.new, statement, True)
                if removed_here[key] and self._is_plain_constant(statement):
                    continue
                if removed_anywhere[key] == removed_here[key] or self._shadows(statement):
                    kept.append(statement)
            edit.added = kept
            edit.removed = [
                each
                for each in edit.removed
                if not (added_here[self._key(self.old, each, True)] and self._is_plain_constant(each))
            ]
            if edit.file not in self.new.paths:
                keys = [self._key(self.old, each, True) for each in edit.removed]
                pairs = zip(edit.removed, keys, strict=True)
                edit.removed = [each for each, key in pairs if added_anywhere[key] == added_here[key]]

    def _shadows(self, statement: Statement) -> bool:
        """Whether it gives a name of its module another meaning than that name had there."""
        return any(self.was_rebound(statement.file, name) for name in bound_names(statement))

    def was_rebound(self, file: str, name: str) -> bool:
        """Whether a global name refers to something else than it did."""
        before = self.now_called(self.old.resolve(file, name))
        return before is not None and before != self.new.resolve(file, name)

    def _key(self, package: PackageSource, statement: Statement, with_referents: bool) -> tuple[object, ...]:
        """An import is known by what it binds. In another file, so are the global names in any statement."""

        def placed(referent: Referent | None) -> Referent | None:
            return self.now_called(referent) if package is self.old else referent

        if statement.alias:
            alias = statement.alias
            # `import a.b` binds `a`, and is there for what else it imports.
            loads = alias.name if isinstance(statement.node, ast.Import) and not alias.asname else ""
            return statement.block, *bound_names(statement), loads, placed(package.imported_by(statement))
        names = [each for each in statement.nodes if isinstance(each, ast.Name)] if with_referents else []
        return statement.block, statement.code, *(placed(package.evaluate(statement, each)) for each in names)


def _symbols(package: PackageSource, file: str) -> Iterator[tuple[str, list[Statement]]]:
    module = package.module(file)
    yield from module.by_symbol.items() if module else ()


def _definitions(package: PackageSource, files: Collection[str]) -> dict[Referent, _Definition]:
    """The global names that these files define."""
    found = {}
    for module in filter(None, map(package.module, files)):
        names = [
            name for name, bindings in module.bindings.items() if any(not each.alias for each in bindings)
        ]
        neighbours = frozenset(names)
        for name in names:
            body = " ".join(each.code for each in module.by_symbol.get(name, [])[1:])
            found[Referent(module.file, name)] = _Definition(body, neighbours)
    return found
