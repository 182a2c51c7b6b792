"""The C++ of one release, and the nodes in which two releases differ."""

import difflib
import filecmp
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.changes.cpp.outline import Node, NodeKind, Outline, outline_of
from harness.targets import native_sources
from harness.targets.release import Release

REGISTRATIONS = ("PYBIND11_MODULE", "TORCH_LIBRARY")


class NodeInFile(NamedTuple):
    file: str
    node: Node


class CppSources:
    """A file is taken apart only if it differs, or has a word that is looked for."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self.paths = release.native_files()
        self.outline = functools.cache(self._outline)
        self.mentions = functools.cache(self._mentions)

    @functools.cached_property
    def _contents(self) -> dict[str, bytes]:
        return {name: path.read_bytes() for name, path in self.paths.items()}

    def _outline(self, name: str) -> Outline:
        return outline_of(self.paths.get(name))

    def files_with(self, text: str) -> list[str]:
        return [name for name, content in self._contents.items() if text.encode() in content]

    def built(self) -> set[str]:
        """The files that its extensions name as their sources."""
        return {name for each in self._release.recipes() for name in each.sources}

    def included_by(self, name: str) -> set[str]:
        """Every file that one of its includes could mean."""
        included = native_sources.included_names(self._contents.get(name, b""))
        return {each for each in self.paths if each.rpartition("/")[2] in included}

    def _mentions(self, word: str) -> list[NodeInFile]:
        return [
            NodeInFile(name, each)
            for name in self.files_with(word)
            for each in self.outline(name).nodes
            if word in each.words
        ]


def is_registration(node: Node) -> bool:
    """Whether it is in a block that gives functions their names in Python or in torch."""
    return node.function is not None and any(each in node.symbol for each in REGISTRATIONS)


@dataclass
class CppEdit:
    """What happened to the functions or declarations of one name, in whichever file they are."""

    added: list[NodeInFile] = field(default_factory=list)
    removed: list[NodeInFile] = field(default_factory=list)
    gaps: list[NodeInFile] = field(default_factory=list)
    """Nodes of the new release that stand where others were taken out."""


class CppDiff:
    def __init__(self, old: Release, new: Release) -> None:
        self.old = CppSources(old)
        self.new = CppSources(new)
        before, after = self.old.paths, self.new.paths
        names = sorted(before.keys() | after.keys()) if before and after else []
        differing = [
            name
            for name in names
            if name not in before
            or name not in after
            or not filecmp.cmp(before[name], after[name], shallow=False)
        ]
        self.files = [
            name for name in differing if self.old.outline(name).is_whole and self.new.outline(name).is_whole
        ]
        """Those that differ, and could be taken apart."""

    def covers(self, name: str) -> bool:
        """A project may have a file under a longer path than its package does."""
        return any(f"/{name}".endswith(f"/{each}") for each in self.files)

    @functools.cached_property
    def edits(self) -> list[CppEdit]:
        sides: list[dict[str, list[NodeInFile]]] = [defaultdict(list), defaultdict(list)]
        dropped, taken = self._switched()
        files = ((set(self.files) - taken) | dropped, set(self.files) | taken)
        for sources, names, by_symbol in zip((self.old, self.new), files, sides, strict=True):
            for name in sorted(names):
                for node in sources.outline(name).nodes:
                    by_symbol[node.symbol].append(NodeInFile(name, node))
        edits = (self._compare(sides[0][symbol], sides[1][symbol]) for symbol in list(sides[1] | sides[0]))
        return [each for each in edits if each.added or each.removed]

    def _switched(self) -> tuple[set[str], set[str]]:
        """Files that both releases hold: those that the build stops using, and those that it uses instead."""
        in_both = self.old.paths.keys() & self.new.paths.keys()
        if not in_both:
            return set(), set()
        before, after = self.old.built(), self.new.built()
        dropped, taken = (before - after) & in_both, (after - before) & in_both
        for name in self.files:
            before, after = (side.included_by(name) & in_both for side in (self.old, self.new))
            if before - after and after - before:
                dropped |= before - after
                taken |= after - before
        return dropped, taken

    def _compare(self, before: list[NodeInFile], after: list[NodeInFile]) -> CppEdit:
        edit = CppEdit()
        keys = [
            [_key(sources, each) for each in side]
            for sources, side in ((self.old, before), (self.new, after))
        ]
        for tag, first, last, start, end in difflib.SequenceMatcher(None, keys[0], keys[1]).get_opcodes():
            if tag != "equal":
                edit.removed += before[first:last]
                edit.added += after[start:end]
            if tag == "delete" and after:
                # Of its two neighbours, one at its own depth runs exactly when it would have.
                neighbours = [*after[start : start + 1], *after[max(start - 1, 0) : start]]
                level = (each for each in neighbours if _context(each.node) == _context(before[first].node))
                edit.gaps.append(next(level, neighbours[-1]))
        return edit


def _key(sources: CppSources, placed: NodeInFile) -> tuple[object, ...]:
    """A node that moves into another block, or under a preprocessor condition, has changed."""
    is_conditional = sources.outline(placed.file).arm_at(placed.node.first) is not None
    return (
        placed.node.code,
        _context(placed.node),
        is_conditional and placed.node.kind is not NodeKind.DIRECTIVE,
    )


def _context(node: Node) -> tuple[tuple[str, int], ...]:
    return tuple(_enclosing(node))


def _enclosing(node: Node) -> Iterator[tuple[str, int]]:
    while node.parent:
        arm = next(index for index, block in enumerate(node.parent.blocks) if block is node.siblings)
        yield node.parent.code[0] if node.parent.kind is NodeKind.STATEMENT else "", arm
        node = node.parent
