"""The marks that would show a piece of the new release to have been used, and not merely imported.

Importing a module sets every constant in it, so that proves nothing. What counts is the code that reads it,
in any module, and through any constants that are derived from it.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator

from harness.changes.branches import Branch, innermost_branches
from harness.changes.files import MODULE_LEVEL
from harness.changes.marks import AT_IMPORT, KernelArm, Mark, Member, Span, Watchlist
from harness.changes.needs import Marks
from harness.changes.package import RECEIVERS, PackageSource, Referent, bound_names, scope_of
from harness.changes.statements import Statement

_Value = Referent | Member
_Reader = tuple[Statement, ast.AST]


class RequiredMarks:
    """It keeps a list of all that it has asked for, which the workers then watch."""

    def __init__(self, package: PackageSource) -> None:
        self.package = package
        self._files: set[str] = set()
        self._spans: set[Span] = set()
        self._kernel_arms: set[KernelArm] = set()
        self._members: set[Member] = set()
        self.followed: set[Referent] = set()
        """The values whose use was asked for, and all that is derived from them at import."""
        self._uses: dict[_Value, Marks] = {}
        self._uses_at_import: dict[Referent, Marks] = {}
        # Many constants or classes may share one name, or one reader, which is then looked at only once.
        self._branches = functools.cache(innermost_branches)
        self._of_reader = functools.cache(self._of_whole_statement)
        self._readers_of_word = functools.cache(self._index_word)
        self._readers_of_attribute = functools.cache(self._index_attribute)

    def watchlist(self) -> Watchlist:
        return Watchlist(
            tuple(sorted(self._files)),
            tuple(sorted(self._spans)),
            tuple(sorted(self._kernel_arms)),
            tuple(sorted(self._members)),
        )

    def of_lines(self, file: str, lines: range, detail: str = "") -> Marks:
        self._files.add(file)
        return frozenset(Mark(file, line, detail) for line in lines)

    def of_running(self, file: str, lines: range) -> Marks:
        """In a call or at import."""
        return self.of_lines(file, lines) | self.of_lines(file, lines, AT_IMPORT)

    def of_branch(self, statement: Statement, branch: Branch) -> Marks:
        span = branch.span(statement.file)
        if not statement.is_in_kernel or statement.node is statement.function:
            self._spans.add(span)
        elif branch.condition and statement.function:
            first_line = statement.function.decorator_list[0].lineno
            self._kernel_arms.add(KernelArm(span, first_line, branch.condition))
        else:
            return self.of_lines(statement.file, statement.lines)
        self._files.add(statement.file)
        return frozenset([span.mark])

    def of_use(self, values: list[_Value]) -> Marks:
        """Empty if nothing in the package reads any of them."""
        for value in values:
            if value not in self._uses:
                self._uses[value] = self._follow([value])
        return _union({self._uses[value] for value in values})

    def of_use_after_import(self, statement: Statement) -> Marks:
        """For a function that is called at import: the use of what it computes, or decorates, there."""
        function = Referent(statement.file, statement.symbol)
        if function not in self._uses_at_import:
            self._uses_at_import[function] = frozenset()  # Until it is known, since it may lead back here.
            marks: set[Mark] = set()
            derived: list[_Value] = []
            for reader, node in self._readers(function):
                if _is_at_import(reader) and _is_called(reader, node):
                    derived += self.values_set_by(reader)
                    marks |= self.of_lines(reader.file, reader.lines) if reader.function else set()
            self._uses_at_import[function] = self._follow(derived) | marks
        return self._uses_at_import[function]

    def of_instance(self, owner: Referent) -> Marks:
        """Any method, its own or inherited, ran on an instance of this class."""
        member = Member(*owner, "")
        self._members.add(member)
        marks: set[Mark] = set()
        for ancestor in self.package.ancestors(*owner):
            module = self.package.module(ancestor.file)
            for statement in module.methods.get(ancestor.name, ()) if module else ():
                self._files.add(statement.file)
                marks.update(member.read_at(statement.file, line) for line in statement.lines)
        return frozenset(marks)

    def values_set_by(self, statement: Statement) -> list[_Value]:
        """What a statement that runs at import binds, fills or decides."""
        if statement.node is statement.function:
            return []
        scope = scope_of(statement)
        names = bound_names(statement)
        if scope != MODULE_LEVEL:
            return [Member(statement.file, scope, name) for name in names]
        values: list[_Value] = [Referent(statement.file, name) for name in names]
        for target in _filled_by(statement):
            referent = self.package.evaluate(statement, target)
            if referent and referent.file and referent.name:
                owner, _, name = referent.name.rpartition(".")
                values.append(Member(referent.file, owner, name) if owner else referent)
        return values

    def _follow(self, values: list[_Value]) -> Marks:
        found: set[Marks] = set()
        seen = set(values)
        pending = list(values)
        while pending:
            value = pending.pop()
            for reader, node in self._readers(value):
                if reader.function:
                    found.add(self._of_reading(value, reader, node))
                    continue
                for statement in self._with_its_blocks(reader):
                    derived = [each for each in self.values_set_by(statement) if each not in seen]
                    seen.update(derived)
                    pending += derived
                    if statement.node is statement.function:
                        found.add(self.of_lines(statement.file, statement.lines))
        for value in seen:
            name = f"{value.owner}.{value.name}" if isinstance(value, Member) else value.name
            self.followed.add(Referent(value.file, name))
        return _union(found)

    def _with_its_blocks(self, statement: Statement) -> Iterator[Statement]:
        """A condition at import also decides the statements under it."""
        yield statement
        module = self.package.module(statement.file)
        if module and isinstance(statement.node, ast.If | ast.For | ast.While | ast.With):
            yield from (
                each for each in module.statements if each.line in statement.lines and _is_at_import(each)
            )

    def _of_reading(self, value: _Value, reader: Statement, node: ast.AST) -> Marks:
        if reader.node is reader.function:  # In a decorator or a default, so each call depends on it.
            return self.of_lines(reader.file, reader.lines)
        if isinstance(value, Member) and ast.unparse(_owner_in(node)) in RECEIVERS:
            self._members.add(value)
            self._files.add(reader.file)
            return frozenset(value.read_at(reader.file, line) for line in reader.lines)
        branch = self._branches(reader).get(node)
        if branch:
            return self.of_branch(reader, branch)
        return self._of_reader(reader)

    def _of_whole_statement(self, reader: Statement) -> Marks:
        later = self.of_use_after_import(reader)
        return self.of_lines(reader.file, reader.lines) | (
            later or self.of_running(reader.file, reader.lines)
        )

    def _readers(self, value: _Value) -> Iterator[tuple[Statement, ast.AST]]:
        if isinstance(value, Member):
            yield from self._readers_of_member(value)
            return
        # A name that this module imports is read under that name here, and as what it refers to elsewhere.
        meanings = {value, self.package.resolve(*value) or value}
        words = [value.name.rpartition(".")[2]]
        for word in words:
            for meaning in meanings:
                for statement, node in self._readers_of_word(word).get(meaning, ()):
                    if not isinstance(node, ast.alias):
                        yield statement, node
                    elif node.asname and node.asname not in words:
                        words.append(node.asname)

    def _index_word(self, word: str) -> dict[Referent | None, list[_Reader]]:
        """Where it is read or imported, by what it refers to there."""
        found: dict[Referent | None, list[_Reader]] = defaultdict(list)
        for statement, node in self.package.mentions(word):
            if isinstance(node, ast.alias):
                found[self.package.imported_by(statement)].append((statement, node))
            elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                found[self._referent(statement, node, word)].append((statement, node))
        return found

    def _referent(self, statement: Statement, node: ast.AST, word: str) -> Referent | None:
        if isinstance(node, ast.Name):
            if self.package.is_local(statement, word):
                return self.package.evaluate(statement, node)
            # A name that nothing binds any more is still read here.
            return self.package.resolve(statement.file, word) or Referent(statement.file, word)
        owner = self.package.evaluate(statement, _owner_in(node))
        return self.package.attribute(owner, word) if owner else None

    def _readers_of_member(self, member: Member) -> Iterator[_Reader]:
        on_self, on_class = self._readers_of_attribute(member.name)
        owner = Referent(member.file, member.owner)
        yield from (*on_class.get(owner, ()), *on_class.get(None, ()))
        for relative in self.package.relatives(owner):
            yield from on_self.get(relative, ())

    def _index_attribute(
        self, name: str
    ) -> tuple[dict[Referent, list[_Reader]], dict[Referent | None, list[_Reader]]]:
        """Its readers on `self`, by their class; and the others, by each class that they may get it from.

        Under None are those that read it on an object of unknown class.
        """
        mentions = list(self.package.mentions(name))
        # An object whose own file assigns this attribute, such as autograd's `ctx`, is of another class.
        assigned = {
            (statement.file, ast.unparse(node.value))
            for statement, node in mentions
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }
        on_self: dict[Referent, list[_Reader]] = defaultdict(list)
        on_class: dict[Referent | None, list[_Reader]] = defaultdict(list)
        for reader in mentions:
            statement, node = reader
            if isinstance(node, ast.alias) or isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                continue
            if isinstance(node, ast.Name):
                on_class[Referent(statement.file, scope_of(statement))].append(reader)
                continue
            owner = _owner_in(node)
            named = self.package.evaluate(statement, owner)
            if ast.unparse(owner) in RECEIVERS:
                # A plain function with a `self` may be patched into any class.
                holder = statement.symbol.rpartition(".")[0]
                (on_self[Referent(statement.file, holder)] if holder else on_class[None]).append(reader)
            elif named and self._is_class_or_foreign(named):
                for ancestor in self.package.ancestors(*named):
                    on_class[ancestor].append(reader)
            elif not isinstance(owner, ast.Call) and (statement.file, ast.unparse(owner)) not in assigned:
                on_class[None].append(reader)
        return on_self, on_class

    def _is_class_or_foreign(self, referent: Referent) -> bool:
        module = self.package.module(referent.file)
        return module is None or not referent.name or referent.name in module.by_symbol


def _union(sets: set[Marks]) -> Marks:
    """One set is shared and not copied, since thousands of constants may have the same long reader."""
    sets = sets - {frozenset()}
    return sets.pop() if len(sets) == 1 else frozenset().union(*sets)


def _is_at_import(statement: Statement) -> bool:
    return statement.function is None or statement.node is statement.function


def _is_called(statement: Statement, node: ast.AST) -> bool:
    is_decorator = any(node is each for each in getattr(statement.node, "decorator_list", ()))
    return is_decorator or any(isinstance(each, ast.Call) and each.func is node for each in statement.nodes)


def _owner_in(node: ast.AST) -> ast.expr:
    """`a` in `a.b`, and in `getattr(a, "b")`."""
    assert isinstance(node, ast.Attribute | ast.Call)
    return node.value if isinstance(node, ast.Attribute) else node.args[0]


def _filled_by(statement: Statement) -> Iterator[ast.expr]:
    """`a` in `a[key] = b` and in `a.update(b)`, and `a.b` in `a.b = c`."""
    match statement.node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            yield owner
    for node in statement.nodes:
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            target: ast.expr = node
            while isinstance(target, ast.Subscript):
                target = target.value
            yield target
