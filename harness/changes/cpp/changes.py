"""The changed statements and declarations of C++, each with what would show that it was checked."""

from collections.abc import Iterator

from harness.changes.cpp import evidence
from harness.changes.cpp.diff import CppDiff, CppSources, NodeInFile, is_registration
from harness.changes.cpp.outline import NodeKind
from harness.changes.needs import ChangedStatement, Marks, Reason

_CONDITIONS = ("if", "ifdef", "ifndef", "elif", "else")


def changes_in(diff: CppDiff) -> Iterator[ChangedStatement]:
    for edit in diff.edits:
        for placed in (*edit.added, *edit.gaps):
            needs = tuple(_needs(diff.new, placed, is_new=placed in edit.added))
            if needs:
                yield ChangedStatement(placed.file, placed.node.symbol, placed.node.first, needs)


def ordering_changes(diff: CppDiff) -> Iterator[tuple[str, str, int]]:
    for edit in filter(evidence.changes_ordering, diff.edits):
        yield from ((file, node.symbol, node.first) for file, node in (*edit.added, *edit.gaps))


def _needs(sources: CppSources, placed: NodeInFile, is_new: bool) -> Iterator[tuple[Marks, Reason]]:
    node = placed.node
    is_condition = node.kind is NodeKind.DIRECTIVE and node.code[1:2] != () and node.code[1] in _CONDITIONS
    if is_condition and is_new and sources.outline(placed.file).arm_at(node.first):
        yield evidence.of_condition(sources, placed), Reason.CONDITIONAL
    elif node.function and not is_registration(node):
        yield evidence.of_function(placed), Reason.NATIVE
        yield evidence.of_running(sources, placed), Reason.BRANCH
        yield from ((marks, Reason.BRANCH) for marks in evidence.of_arms(placed) if is_new)
    elif (
        node.kind is not NodeKind.DIRECTIVE
        and node.code[:1] != ("static_assert",)
        and "namespace" not in node.code
    ):
        # What nothing mentions changes nothing. Neither does a function's registration being taken away.
        marks = evidence.of_use(sources, placed) if is_new or not is_registration(node) else frozenset()
        if marks:
            yield marks, Reason.NATIVE_UNUSED
            if sources.outline(placed.file).arm_at(node.first):
                yield evidence.of_condition(sources, placed), Reason.CONDITIONAL
