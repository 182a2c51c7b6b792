"""The declarations and statements of a C++ file, found from its brackets and without expanding anything.

A real parser would need each file's macros and headers. This only has to tell which lines belong together.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from harness.changes.files import MAX_PARSED_BYTES, MODULE_LEVEL

_TOKEN = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)|(^[ \t]*\#(?:\\\n|/\*.*?\*/|[^\n])*"""
    r"""|R"([^(\s"]{0,16})\(.*?(?:\)\2"|\Z)"""
    r"""|"(?:\\.|[^"\\\n])*"?|\d[\w.']*|'(?:\\.|[^'\\\n])*'?|\w+|::|->|[-+*/%&|^!=<>]=|&&|\|\||\+\+|--|\S)""",
    re.S | re.M,
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_WITH_A_CONDITION = {"if", "for", "while", "switch", "catch"}
_TYPES = {"struct", "class", "union", "enum"}
_NOT_A_FUNCTION_S_NAME = re.compile(r"__\w+|alignas|decltype|noexcept|requires|sizeof|[A-Z][A-Z\d_]+")
_MACRO = re.compile(r"[A-Z][A-Z\d_]+")
_MOST_DEPTH = 60


class NodeKind(Enum):
    FUNCTION = auto()
    TYPE = auto()
    DECLARATION = auto()
    MACRO = auto()
    DIRECTIVE = auto()
    STATEMENT = auto()


class _Token(NamedTuple):
    text: str
    line: int


@dataclass(eq=False)
class Node:
    kind: NodeKind
    code: tuple[str, ...]
    """Its own tokens, without those of its blocks."""
    first: int
    last: int
    """The lines of all of it, and of its own tokens before any block."""
    last_own: int
    blocks: list[list["Node"]] = field(default_factory=list)
    names: tuple[str, ...] = ()
    """Those that it declares."""
    parent: "Node | None" = None
    siblings: list["Node"] = field(default_factory=list)
    """Its block, which it is part of."""

    @property
    def lines(self) -> range:
        return range(self.first, self.last + 1)

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """With those in its strings."""
        return frozenset(re.findall(r"[A-Za-z_]\w*", " ".join(self.code)))

    @functools.cached_property
    def function(self) -> "Node | None":
        """The outermost that it is in, or is."""
        outer = self.parent.function if self.parent else None
        return outer or (self if self.kind is NodeKind.FUNCTION else None)

    @functools.cached_property
    def symbol(self) -> str:
        owner = self.function or self.parent or self
        return owner.names[0] if owner.names else MODULE_LEVEL

    def walk(self) -> Iterator["Node"]:
        yield self
        for block in self.blocks:
            for each in block:
                yield from each.walk()


@dataclass(frozen=True)
class Outline:
    top: list[Node]
    arms: list[range]
    """The lines of each branch of a preprocessor condition, but for an include guard."""
    is_whole: bool = True
    """False if it is too large, or its brackets do not match, as when two branches each open one."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return [node for each in self.top for node in each.walk()]

    @functools.cached_property
    def _symbols(self) -> dict[int, str]:
        declared = (node for node in self.nodes if node.function in (None, node))
        return {line: node.symbol for node in declared for line in node.lines}

    def symbol_at(self, line: int) -> str:
        return self._symbols.get(line, MODULE_LEVEL)

    def arm_at(self, line: int) -> range | None:
        return min((each for each in self.arms if line in each), key=len, default=None)


class _Unbalanced(Exception):
    pass


def outline_of(path: Path | None) -> Outline:
    if path is None:
        return Outline([], [])
    if path.stat().st_size > MAX_PARSED_BYTES:
        return Outline([], [], is_whole=False)
    tokens = list(_tokens(path.read_text("utf-8-sig", "replace")))
    try:
        reader = _Reader(tokens)
        top = reader.declarations(0)
        if reader.next:
            raise _Unbalanced
    except _Unbalanced:
        return Outline([], [], is_whole=False)
    _link(top, None)
    return Outline(top, list(_arms(tokens)))


def _tokens(text: str) -> Iterator[_Token]:
    line, position = 1, 0
    for found in _TOKEN.finditer(text):
        line += text.count("\n", position, found.start())
        position = found.start()
        if found[1]:
            yield _Token(found[1].lstrip(), line)


def _link(block: list[Node], parent: Node | None) -> None:
    for node in block:
        node.parent, node.siblings = parent, block
        for inner in node.blocks:
            _link(inner, node)


def _arms(tokens: list[_Token]) -> Iterator[range]:
    opened: list[int | None] = []
    for token, following in zip(tokens, [*tokens[1:], tokens[0]] if tokens else (), strict=True):
        name, *rest = re.findall(r"\w+", token.text) or [""]
        if not token.text.startswith("#"):
            continue
        if name.startswith(("el", "endif")) and opened and (start := opened.pop()) is not None:
            yield range(start, token.line)
        if name.startswith(("if", "el")):
            is_guard = name == "ifndef" and re.findall(r"\w+", following.text) == ["define", *rest[:1]]
            opened.append(None if is_guard else token.line)


class _Reader:
    def __init__(self, tokens: list[_Token]) -> None:
        self._tokens = tokens
        self._at = 0

    @property
    def next(self) -> str:
        return self._tokens[self._at].text if self._at < len(self._tokens) else ""

    def _take(self) -> _Token:
        if not self.next:
            raise _Unbalanced
        self._at += 1
        return self._tokens[self._at - 1]

    def _node(
        self, kind: NodeKind, own: list[_Token], blocks: list[list[Node]], names: tuple[str, ...] = ()
    ) -> Node:
        if not own:
            raise _Unbalanced
        last = self._tokens[self._at - 1].line
        starts = [block[0].first for block in blocks if block]
        last_own = max(each.line for each in own if not starts or each.line <= starts[0] or each is own[0])
        return Node(kind, tuple(each.text for each in own), own[0].line, last, last_own, blocks, names)

    def _directive(self) -> Node:
        token = self._take()
        code = tuple(each.text for each in _tokens(token.text[1:].replace("\\\n", " ")))
        last = token.line + token.text.count("\n")
        is_macro = code[:1] == ("define",) and len(code) > 1
        kind = NodeKind.MACRO if is_macro else NodeKind.DIRECTIVE
        return Node(kind, ("#", *code), token.line, last, last, names=code[1:2] if is_macro else ())

    def _group(self, own: list[_Token], blocks: list[list[Node]] | None, depth: int) -> None:
        """Takes a bracket and all that is in it. With `blocks`, the body of a lambda is taken apart."""
        if depth > _MOST_DEPTH:
            raise _Unbalanced
        before = own[-1].text if own else ""
        if blocks is not None and self.next == "{" and before in (")", "]", "mutable"):
            blocks.append(self._body(depth))
            return
        # All that a macro is given comes to be on one line.
        blocks = None if _MACRO.fullmatch(before) else blocks
        own.append(self._take())
        closing = _CLOSING[own[-1].text]
        while self.next != closing:
            self._piece(own, blocks, depth + 1)
        own.append(self._take())

    def _piece(self, own: list[_Token], blocks: list[list[Node]] | None, depth: int) -> None:
        if self.next in _CLOSING:
            self._group(own, blocks, depth)
        elif self.next in _CLOSING.values():
            raise _Unbalanced
        else:
            own.append(self._take())

    def declarations(self, depth: int) -> list[Node]:
        """Up to a closing brace, or the end. Those of a namespace are among them."""
        if depth > _MOST_DEPTH:
            raise _Unbalanced
        found = []
        while self.next not in ("", "}"):
            found += [self._directive()] if self.next.startswith("#") else self._declaration(depth)
        return found

    def _declaration(self, depth: int) -> list[Node]:
        own: list[_Token] = []
        outer: list[str] = []  # Its tokens outside brackets, with `(` for a pair of them.
        blocks: list[list[Node]] = []
        kind = NodeKind.DECLARATION
        angles = 0
        while self.next not in ("", "}", ";"):
            token = self.next
            if token == "{" and ("namespace" in outer or outer[-2:-1] == ["extern"]):
                self._take()
                inside = self.declarations(depth + 1)
                self._take()
                return inside
            if token == "{" and _opens_a_function(outer):
                blocks.append(self._body(depth))
                return [self._node(NodeKind.FUNCTION, own, blocks, _function_name(outer))]
            if token == "{" and _TYPES.intersection(outer) and not {"enum", "="}.intersection(outer):
                self._take()
                blocks.append(self.declarations(depth + 1))
                self._take()
                kind = NodeKind.TYPE
                outer.append(token)
                continue
            if token.startswith("#") and outer[-1:] == ["("]:
                break  # A macro that needs no semicolon.
            is_comparison = "=" in outer or outer[-1:] == ["operator"]
            angles += token == "<" and not is_comparison
            outer += [token] if not angles and not token.startswith("#") else []
            angles -= token == ">" and angles > 0
            self._piece(own, None, depth)
        if self.next == ";":
            self._take()
        return [self._node(kind, own, blocks, _declared_names(outer, own))] if own else []

    def _body(self, depth: int) -> list[Node]:
        self._take()
        found = []
        while self.next != "}":
            found.append(self._statement(depth + 1))
        self._take()
        return found

    def _arm(self, depth: int) -> list[Node]:
        return self._body(depth) if self.next == "{" else [self._statement(depth + 1)]

    def _statement(self, depth: int) -> Node:
        if depth > _MOST_DEPTH:
            raise _Unbalanced
        if self.next.startswith("#"):
            return self._directive()
        own: list[_Token] = []
        blocks: list[list[Node]] = []
        word = self.next
        if word == "{":
            own.append(self._tokens[self._at])
            blocks.append(self._body(depth))
        elif word in _WITH_A_CONDITION or word in ("do", "try", "else"):
            own.append(self._take())
            while word in _WITH_A_CONDITION and own[-1].text != ")":
                self._piece(own, None, depth)
            while self.next.startswith("#"):
                own.append(self._take())
            blocks.append(self._arm(depth))
            if word == "if" and self.next == "else":
                self._take()
                blocks.append(self._arm(depth))
        else:
            end = ":" if word in ("case", "default") else ";"
            while self.next != "}" and (not own or own[-1].text != end):
                self._piece(own, blocks, depth)
        return self._node(NodeKind.STATEMENT, own, blocks)


def _opens_a_function(outer: list[str]) -> bool:
    """Whether a brace after these tokens opens a body, and not a type or an initial value."""
    if "(" not in outer or ("=" in outer and "operator" not in outer):
        return False
    if _TYPES.intersection(outer):
        return outer[-1] in ("(", "const", "noexcept")
    initialises_members = (
        ":" in outer[len(outer) - outer[::-1].index("(") :] or ":" in outer[outer.index("(") :]
    )
    return not initialises_members or outer[-1] in ("(", "{")


def _function_name(outer: list[str]) -> tuple[str, ...]:
    if "operator" in outer:
        return ()
    called = [
        word for word, following in itertools.pairwise(outer) if following == "(" and word.isidentifier()
    ]
    return tuple([word for word in called if not _NOT_A_FUNCTION_S_NAME.fullmatch(word)][:1] or called[-1:])


def _declared_names(outer: list[str], own: list[_Token]) -> tuple[str, ...]:
    if "enum" in outer:
        return tuple(each.text for each in own if each.text.isidentifier() and each.text not in _TYPES)
    if "{" in outer and _TYPES.intersection(outer):
        head = outer[: min(outer.index(mark) for mark in ("{", ":") if mark in outer)]
        words = (
            *[each for each in head if each.isidentifier() and each != "final"][-1:],
            *outer[outer.index("{") :],
        )
        return tuple(each for each in words if each.isidentifier() and each not in _TYPES)
    if "(" in outer and "=" not in outer[: outer.index("(")]:
        name = _function_name(outer)
        return () if name and _MACRO.fullmatch(name[0]) else name  # What a macro declares cannot be told.
    ends = itertools.pairwise([*outer, ";"])
    found = []
    is_in_value = False
    for word, following in ends:
        found += (
            [word]
            if word.isidentifier() and following in ("=", ",", ";", "[", "{") and not is_in_value
            else []
        )
        is_in_value = word == "=" or (is_in_value and word != ",")
    return tuple(found)
