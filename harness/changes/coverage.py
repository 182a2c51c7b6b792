"""What a new release changed, and which of that no judged case or test has shown to run."""

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator

import msgspec

from harness.changes import kernel_lines, unjudged
from harness.changes.branches import branches_of
from harness.changes.cpp import changes as cpp
from harness.changes.cpp.diff import CppDiff as CppDiff
from harness.changes.diff import Diff, Edit
from harness.changes.evidence import RequiredMarks
from harness.changes.files import MODULE_LEVEL, differing_files
from harness.changes.lost_names import callers_of_lost_method, users_of_lost_names
from harness.changes.marks import NAMED_BY_KERNEL, Mark, Member, Watchlist
from harness.changes.needs import ChangedStatement, Marks, Reason
from harness.changes.other_files import FileKind, OtherFile, other_files
from harness.changes.package import PackageSource, Referent, bound_names, scope_of
from harness.changes.statements import Statement
from harness.model.report import Unchecked
from harness.targets.release import Release

_FILE_ADVICE = {
    FileKind.NATIVE: "this native code changed, and there is no way to tell here which of it ran. Review it",
    FileKind.DATA: "no judged case ran differently for this file. Add a test that depends on what changed",
    FileKind.UNPARSED: "this module is too large or too deeply nested to be compared, or does not parse",
}


def _beyond_judging(diff: Diff, edit: Edit, on_gpu: bool) -> Reason | None:
    if not on_gpu and unjudged.changes_ordering(diff, edit):
        return Reason.ORDERING
    if unjudged.loses_platform_branch(edit):
        return Reason.PLATFORM
    return Reason.PADDING if unjudged.loses_padding(edit) else None


class Coverage:
    def __init__(self, old: Release, new: Release) -> None:
        self._package = PackageSource(new)
        self._evidence = RequiredMarks(self._package)
        files = [name for name, _, _ in differing_files(old, new) if name.endswith(".py")]
        self._diff = Diff(PackageSource(old), self._package, files)
        self._removed_methods: list[Member] = []
        changes: dict[tuple[str, str, int], ChangedStatement] = {}
        edited = [each for edit in self._diff.edits for each in self._changes_in(edit)]
        self._cpp = CppDiff(old, new)
        native = list(cpp.changes_in(self._cpp))
        for change in (*edited, *map(self._left_behind, users_of_lost_names(self._diff)), *native):
            place = (change.file, change.symbol, change.line)
            earlier = changes[place].needs if place in changes else ()
            changes[place] = ChangedStatement(*place, earlier + change.needs)
        self.changes = list(changes.values())
        others = other_files(old, new, self._package, self._diff.moved_folders)
        self.files: list[OtherFile] = [each for each in others if not self._cpp.covers(each.path)]
        native_files = {mark.file for change in native for marks, _ in change.needs for mark in marks}
        self.watchlists = (
            Watchlist(removed_methods=tuple(self._removed_methods)),
            msgspec.structs.replace(self._evidence.watchlist(), native_files=tuple(sorted(native_files))),
        )
        """For the old release's workers, and for the new one's."""

    def unmet_needs(self, seen: Collection[Mark], functions: Collection[str]) -> int:
        """Of the changes in these `file::function`. A line and each of its branches count apart."""
        changes = [each for name in functions for each in self._by_function.get(name, ())]
        marks = self._with_implied(seen, {each.file for each in changes})
        return sum(needed.isdisjoint(marks) for each in changes for needed, _ in each.needs)

    def is_used_by(self, seen: Collection[Mark]) -> bool:
        """Whether these marks show the use of a changed constant, attribute or import."""
        return not self._marks_of_use.isdisjoint(seen)

    def may_have_another_value(self, dotted: str) -> bool:
        """Whether this name is, or lies inside, a constant or an attribute that the change affects."""
        top, *path = dotted.split(".")
        referent = self._package.module_named(top)
        for name in path:
            spelled = Referent(referent.file, name)
            referent = self._package.attribute(referent, name)
            if referent in self._evidence.followed or spelled in self._evidence.followed:
                return True
        return False

    def unchecked(
        self, seen: Collection[Mark], on_gpu: bool, data_in_use: Collection[str]
    ) -> list[Unchecked]:
        """`data_in_use` are the data files that made some judged case run differently."""
        marks = self._with_implied(seen, self.watchlists[1].files)
        reasons: dict[tuple[str, str, int], Reason] = {}
        for change in self.changes:
            missing = next((reason for needed, reason in change.needs if needed.isdisjoint(marks)), None)
            if missing is Reason.NOT_REACHED and self._has_run(change.file, change.symbol, marks):
                missing = Reason.BRANCH
            if missing:
                reasons[change.file, change.symbol, change.line] = missing
        changed = {(each.file, each.symbol, each.line) for each in self.changes}
        for edit in self._diff.edits:
            reason = _beyond_judging(self._diff, edit, on_gpu)
            if reason:
                places = ((edit.file, edit.symbol, each.line) for each in (*edit.added, *edit.gaps))
                reasons |= {place: reason for place in places if place in changed and place not in reasons}
        for place in () if on_gpu else cpp.ordering_changes(self._cpp):
            reasons.setdefault(place, Reason.ORDERING)
        lines = defaultdict(list)
        for (file, symbol, line), reason in reasons.items():
            lines[file, symbol, reason].append(line)
        return [
            *(
                Unchecked(file, symbol, sorted(each), why.value)
                for (file, symbol, why), each in lines.items()
            ),
            *(
                Unchecked(each.path, "", [], _FILE_ADVICE[each.kind])
                for each in self.files
                if each.path not in data_in_use
            ),
        ]

    @functools.cached_property
    def _by_function(self) -> dict[str, list[ChangedStatement]]:
        found = defaultdict(list)
        for change in self.changes:
            found[f"{change.file}::{change.symbol}"].append(change)
        return found

    @functools.cached_property
    def _marks_of_use(self) -> Marks:
        needs = (need for change in self.changes for need in change.needs)
        uses = (Reason.UNUSED, Reason.REMOVED, Reason.NATIVE_UNUSED)
        return frozenset().union(*{marks for marks, why in needs if why in uses})

    def _with_implied(self, seen: Collection[Mark], files: Collection[str]) -> set[Mark]:
        """With the lines of kernels that ran and left no operation."""
        lines: dict[tuple[str, str], set[int]] = defaultdict(set)
        for mark in seen:
            lines[mark.file, mark.detail].add(mark.line)
        marks = set(seen)
        for module in filter(None, map(self._package.module, files)):
            implied = kernel_lines.implied(
                module.tree, lines[module.file, ""], lines[module.file, NAMED_BY_KERNEL]
            )
            marks.update(Mark(module.file, line) for line in implied)
        return marks

    def _has_run(self, file: str, symbol: str, marks: set[Mark]) -> bool:
        module = self._package.module(file)
        assert module
        header = module.by_symbol[symbol][0]
        return header.function is not None and any(Mark(file, line) in marks for line in header.lines)

    def _changes_in(self, edit: Edit) -> Iterator[ChangedStatement]:
        if edit.file not in self._package.paths:
            return  # Whatever imported a module that is gone has changed too, or fails.
        if not edit.after:
            yield from self._removed_symbol(edit)
            return
        known = {branch.key for statement in edit.removed for branch in branches_of(statement)}
        conditions = {each.code for each in edit.removed}
        added = {each.node for each in edit.added}
        for statement in edit.added:
            needs = [*self._needs_to_run(statement), *self._needs_use(edit, statement)]
            branches = (each for each in branches_of(statement) if each.key not in known)
            needs += [(self._evidence.of_branch(statement, each), Reason.BRANCH) for each in branches]
            if statement.code not in conditions:
                needs += self._needs_arms(statement, added)
            yield ChangedStatement(edit.file, edit.symbol, statement.line, tuple(needs))
        if edit.after[0].function:
            for gap in edit.gaps:
                yield ChangedStatement(edit.file, edit.symbol, gap.line, tuple(self._needs_to_run(gap)))
        else:
            yield from self._removed_values(edit)

    def _left_behind(self, user: Statement) -> ChangedStatement:
        needs = ((self._evidence.of_running(user.file, user.lines), Reason.LOST_NAME),)
        return ChangedStatement(user.file, user.symbol, user.line, needs)

    def _needs_to_run(self, statement: Statement) -> Iterator[tuple[Marks, Reason]]:
        yield self._evidence.of_running(statement.file, statement.lines), Reason.NOT_REACHED
        later = self._evidence.of_use_after_import(statement) if statement.function else None
        if later:
            yield self._evidence.of_lines(statement.file, statement.lines) | later, Reason.UNUSED

    def _needs_arms(self, statement: Statement, added: set[ast.AST]) -> Iterator[tuple[Marks, Reason]]:
        """A new condition sends other inputs into each arm. An `added` arm is a change of its own."""
        node = statement.node
        arms = []
        if isinstance(node, ast.If):
            arms = [node.body, node.orelse]
        elif isinstance(node, ast.While | ast.For | ast.match_case | ast.ExceptHandler):
            arms = [node.body]
        for arm in arms:
            does_work = any(not isinstance(each, ast.Raise | ast.Pass) for each in arm)
            if does_work and arm[0] not in added and arm[0].lineno > statement.line:
                lines = range(arm[0].lineno, (arm[-1].end_lineno or 0) + 1)
                yield self._evidence.of_running(statement.file, lines), Reason.BRANCH

    def _needs_use(self, edit: Edit, statement: Statement) -> Iterator[tuple[Marks, Reason]]:
        """For a statement that runs at import."""
        if statement.function:
            return
        if statement.alias and not self._diff.was_rebound(edit.file, *bound_names(statement)):
            return  # What uses a new name has changed too.
        marks = self._evidence.of_use(self._evidence.values_set_by(statement))
        if statement.alias:
            marks |= self._of_definition(self._package.imported_by(statement))
        elif edit.symbol != MODULE_LEVEL and (isinstance(statement.node, ast.ClassDef) or not marks):
            marks |= self._evidence.of_instance(Referent(edit.file, edit.symbol))
        if marks:
            yield marks, Reason.UNUSED

    def _of_definition(self, referent: Referent) -> Marks:
        module = self._package.module(referent.file)
        if module is None or referent.name not in module.by_symbol:
            return frozenset()
        header = module.by_symbol[referent.name][0]
        return (
            self._evidence.of_lines(header.file, header.lines)
            if header.function
            else self._evidence.of_instance(referent)
        )

    def _removed_values(self, edit: Edit) -> Iterator[ChangedStatement]:
        """At import: a constant, an attribute or a table's entry that is gone, while code still reads it."""
        place = (*edit.gaps, *edit.added, *edit.after)[0]
        still_set = {value for each in edit.added for value in self._evidence.values_set_by(each)}
        for statement in (each for each in edit.removed if not each.alias and each.file == edit.file):
            values = [each for each in self._evidence.values_set_by(statement) if each not in still_set]
            marks = self._evidence.of_use(values)
            if marks:
                yield ChangedStatement(edit.file, edit.symbol, place.line, ((marks, Reason.UNUSED),))

    def _removed_symbol(self, edit: Edit) -> Iterator[ChangedStatement]:
        """A method that is gone matters if calls now reach the one that it overrode."""
        header = edit.before[0]
        owner, _, name = edit.symbol.rpartition(".")
        module = self._package.module(edit.file)
        if not (header.function and module and owner in module.by_symbol):
            return
        if self._is_inherited(edit.file, owner, name):
            method = Member(header.file, scope_of(header), name)
            self._removed_methods.append(method)
            place = module.by_symbol[owner][0]
            needs = ((frozenset([method.called]), Reason.REMOVED),)
            yield ChangedStatement(edit.file, edit.symbol, place.line, needs)
        else:
            yield from map(
                self._left_behind, callers_of_lost_method(self._package, Referent(edit.file, owner), name)
            )

    def _is_inherited(self, file: str, owner: str, name: str) -> bool:
        """A mixin also overrides the classes that follow it among a subclass's bases."""
        own = Referent(file, owner)
        for base in self._package.relatives(own):
            if own in self._package.ancestors(*base):
                continue
            module = self._package.module(base.file)
            if module:
                if f"{base.name}.{name}" in module.by_symbol:
                    return True
                continue
            # Another library's class is looked at only if this process has it already, as it has torch's.
            top, *path = base.name.split(".")
            found = functools.reduce(
                lambda outer, inner: getattr(outer, inner, None), path, sys.modules.get(top)
            )
            if found is None or hasattr(found, name):
                return True
        return name.startswith("__") and name.endswith("__")
