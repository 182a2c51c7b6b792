"""The lines whose running shows that a piece of C++ ran.

A compiler leaves no instruction for many statements, such as a constant or an alias. One of those ran if a
later statement of its block did, or an earlier one with no jump between them. A declaration outside any
function was used if code that mentions it ran.
"""

import re
from collections.abc import Iterable, Iterator

from harness.changes.cpp.diff import CppEdit, CppSources, NodeInFile, is_registration
from harness.changes.cpp.outline import Node, NodeKind
from harness.changes.marks import Mark
from harness.changes.needs import Marks

_JUMPS = {"return", "break", "continue", "goto", "throw"}
_LABELS = ("case", "default")
_ORDERING = re.compile(r"\w*(?:stream|Synchronize|EventRecord|CUDAGuard|DeviceGuard)\w*", re.IGNORECASE)


def _marks(file: str, lines: Iterable[int]) -> Marks:
    return frozenset(Mark(file, line) for line in lines)


def of_function(placed: NodeInFile) -> Marks:
    """Any of it ran."""
    return _marks(placed.file, (placed.node.function or placed.node).lines)


def of_running(sources: CppSources, placed: NodeInFile) -> Marks:
    """For a node in a function."""
    file, node = placed
    lines = set(node.lines)
    if node.kind is not NodeKind.FUNCTION:
        index = node.siblings.index(node)
        for later in node.siblings[index + 1 :]:
            if later.code[0] in _LABELS:
                break
            lines.update(later.lines)
        for earlier in reversed(node.siblings[:index]):
            if earlier.code[0] in _LABELS or any(each.words & _JUMPS for each in earlier.walk()):
                break
            lines.update(earlier.lines)
        else:  # Nothing stands between it and the start of its block.
            parent = node.parent
            if parent and parent.kind is NodeKind.FUNCTION:
                lines.update(range(parent.first, parent.last_own + 1))
            elif parent and parent.code[0] in ("{", "do", "try"):
                lines.update(each.line for each in of_running(sources, NodeInFile(file, parent)))
    arm = sources.outline(file).arm_at(node.first)
    return _marks(file, lines.intersection(arm) if arm else lines)


def of_arms(placed: NodeInFile) -> Iterator[Marks]:
    """A new condition sends other inputs into each arm. One that only leaves or raises does no work."""
    for block in placed.node.blocks if placed.node.code[0] == "if" else ():
        if any(
            each.code[0] not in _JUMPS and not re.search("CHECK|ERROR|ASSERT", each.code[0]) for each in block
        ):
            yield _marks(placed.file, range(block[0].first, block[-1].last + 1))


def of_condition(sources: CppSources, placed: NodeInFile) -> Marks:
    """For a preprocessor condition: code under it ran."""
    return _marks(placed.file, sources.outline(placed.file).arm_at(placed.node.first) or ())


def of_use(sources: CppSources, placed: NodeInFile) -> Marks:
    """For a node outside any function, or one that registers a function. Empty if nothing mentions it."""
    marks: set[Mark] = set()
    pending = [placed]
    seen = {placed.node}
    while pending:
        file, node = pending.pop()
        if node.function and not is_registration(node):
            marks |= of_running(sources, NodeInFile(file, node))
            continue
        if is_registration(node):
            marks |= _marks(file, node.lines)
            users = (
                user for word in node.words for user in sources.mentions(word) if _offers(user.node, word)
            )
        elif node.names:
            users = (user for name in node.names for user in sources.mentions(name))
        else:  # A macro or an instantiation, which makes code of the functions that it names.
            marks |= _marks(file, node.lines)
            users = (
                user for word in node.words for user in sources.mentions(word) if word in user.node.names
            )
        for user in users:
            if user.node not in seen:
                seen.add(user.node)
                pending.append(user)
    return frozenset(marks)


def exported_names(node: Node) -> set[str]:
    """Those that a registration gives, which start its strings."""
    starts = (re.match(r'"(?:\w+::)?(\w+)', token) for token in node.code)
    return {each[1] for each in list(filter(None, starts))[:1]}


def _offers(node: Node, word: str) -> bool:
    if is_registration(node):
        return word in exported_names(node)
    return node.kind is NodeKind.FUNCTION and word in node.names


def changes_ordering(edit: CppEdit) -> bool:
    """Whether it loses a stream, a wait or a device guard. The emulator sees only some such losses."""
    before, after = (
        sorted(word for _, node in side if node.function for word in node.code if _ORDERING.fullmatch(word))
        for side in (edit.removed, edit.added)
    )
    return bool(edit.added or edit.gaps) and any(
        before.count(word) > after.count(word) for word in set(before)
    )
