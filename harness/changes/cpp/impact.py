"""Which of an extension's functions a change to its C++ can reach, by following names.

As for Python, a name is matched across all files, which errs towards "reached".
"""

from dataclasses import dataclass

from harness.changes.cpp.diff import CppDiff, CppSources, NodeInFile, is_registration
from harness.changes.cpp.evidence import exported_names
from harness.changes.cpp.outline import Node, NodeKind
from harness.targets.extensions import line_flags

_CONSTANT = {"const", "constexpr", "using", "typedef", "enum", "template", "("}


@dataclass(frozen=True)
class CppImpact:
    places: frozenset[tuple[str, str]] = frozenset()
    """Each function with its file."""
    names: frozenset[str] = frozenset()
    """Those by which Python may get at any of them."""


def reach_of(diff: CppDiff) -> CppImpact | None:
    """None if it could be anything."""
    pending = [each for edit in diff.edits for each in (*edit.added, *edit.removed, *edit.gaps)]
    if not pending:
        return CppImpact()
    if not line_flags.IS_AVAILABLE:
        return None
    sources = diff.new
    changed = {each.node for each in pending}
    pending += _written_by(sources, pending)
    # A macro that pastes tokens can spell any name.
    pasting = (
        NodeInFile(name, node) for name in sources.files_with("##") for node in sources.outline(name).nodes
    )
    pending += (
        each for each in pasting if each.node.kind is NodeKind.MACRO and "# #" in " ".join(each.node.code)
    )
    seen: set[Node] = set()
    places = set()
    names: set[str] = set()
    followed: set[str] = set()
    while pending:
        file, node = pending.pop()
        if node in seen or (_only_instantiates(node) and node not in changed):
            continue
        seen.add(node)
        places.add((file, node.symbol))
        own = exported_names(node) if is_registration(node) else _names_of(node)
        if not own:
            return None
        names |= own
        for name in () if is_registration(node) else own - followed:
            followed.add(name)
            if not all(sources.outline(each).is_whole for each in sources.files_with(name)):
                return None
            pending += sources.mentions(name)
    return CppImpact(frozenset(places), frozenset(names))


def _names_of(node: Node) -> set[str]:
    """Its function's, and those of the types that it is part of, whose operators go unnamed."""
    names: set[str] = set()
    outer: Node | None = node.function or node
    while outer:
        names.update(outer.names)
        outer = outer.parent
    return names


def _only_instantiates(node: Node) -> bool:
    return node.kind is NodeKind.DECLARATION and node.code[0] == "template" and node.code[1:2] != ("<",)


def _written_by(sources: CppSources, changed: list[NodeInFile]) -> list[NodeInFile]:
    """The global variables that changed functions mention, through which they may reach any other."""
    functions = {each.node.function for each in changed if each.node.function}
    words = {word for function in functions for each in function.walk() for word in each.words}
    files = {each.file for each in changed}.union(*map(sources.files_with, ("__constant__", "extern ")))
    return [
        NodeInFile(name, node)
        for name in sorted(files)
        for node in sources.outline(name).top
        if node.kind is NodeKind.DECLARATION and words.intersection(node.names) and _is_variable(node)
    ]


def _is_variable(node: Node) -> bool:
    head = node.code[: node.code.index("=")] if "=" in node.code else node.code
    return _CONSTANT.isdisjoint(head)
