"""Triton's IR as data, read from MLIR's generic text form, in which every operation looks alike."""

import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from harness.device.faults import Site


class Type(Struct, frozen=True, array_like=True):
    element: str
    """As MLIR writes it: `f32`, `i1`. A pointer is `*f32`. For a descriptor, this is its block's type."""
    shape: tuple[int, ...] = ()

    @property
    def pointee(self) -> str:
        return self.element.removeprefix("*")

    @property
    def is_pointer(self) -> bool:
        return self.element.startswith("*")


# In the order of Triton's enumerations, which count from 1.
_CACHE_MODIFIERS = ("none", "ca", "cg", "wb", "cs", "wt", "cv")
_EVICTION_POLICIES = ("evict_normal", "evict_first", "evict_last")


class Operation(Struct, array_like=True):
    name: str
    operands: list[int]
    """Values are numbered through the whole module."""
    results: list[int]
    successors: list[str]
    attributes: dict[str, str]
    regions: "list[list[Block]]"
    operand_types: list[Type] = []
    result_types: list[Type] = []
    sites: list[Site] = []
    """Its line, then the lines of the calls that it was inlined at."""

    def integer(self, attribute: str) -> int:
        return int(self.attributes[attribute].split(":")[0])

    def integers(self, attribute: str) -> list[int]:
        """From `array<i32: 1, 0>`, `dense<[1, 0]>` or `dense<1>`."""
        inside = re.split(r"<(?:i\d+)?", self.attributes[attribute])[1].partition(">")[0]
        return [int(digits) for digits in re.findall(r"-?\d+", inside)]

    def text(self, attribute: str) -> str:
        escaped = self.attributes[attribute].strip('"').encode()
        return re.sub(rb"\\([0-9A-F]{2}|\\)", _unescape, escaped).decode(errors="replace")

    @property
    def cache_modifier(self) -> str:
        """Of a load or a store, as in `cg`. Empty for the default."""
        return self._cache_hint("cache", "cache_modifier", _CACHE_MODIFIERS)

    @property
    def eviction_policy(self) -> str:
        """Of a load or a store, as in `evict_first`. Empty for the default."""
        return self._cache_hint("evict", "eviction_policy", _EVICTION_POLICIES)

    def _cache_hint(self, attribute: str, field: str, names: tuple[str, ...]) -> str:
        """Up to Triton 3.8 each hint is a number. From 3.9 both are fields of one optional attribute."""
        if attribute in self.attributes:
            name = names[self.integer(attribute) - 1]
        else:
            found = re.search(rf"{field} = (\w+)", self.attributes.get("cachePolicy", ""))
            name = found[1] if found else names[0]
        return "" if name == names[0] else name


class Block(Struct, array_like=True):
    label: str
    arguments: list[int]
    operations: list[Operation]


def walk(blocks: list[Block]) -> Iterator[Operation]:
    """Every operation, outer ones first."""
    for block in blocks:
        for operation in block.operations:
            yield operation
            for region in operation.regions:
                yield from walk(region)


class UnreadableIR(ValueError):
    pass


_OPERATION = re.compile(
    r'(?:(?P<results>%[^"]+) = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)'
    r"(?:\[(?P<successors>[^\]]*)\])?(?P<rest>.*)"
)
_ENDING = re.compile(
    r"(?P<attributes>.*) : \((?P<inputs>[^()]*)\) -> (?P<outputs>.*?) loc\((?P<location>.*)\)"
)
_STRING = r'"(?:[^"\\]|\\.)*"'
_ATTRIBUTE = re.compile(rf"([\w.]+) = ({_STRING}|@{_STRING}|(?:array|dense|#[\w.]+)<[^>]*>|[^,}}]+)")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_ARGUMENT = re.compile(r"[( ](%[\w.$-]+): ")
_TYPE = re.compile(
    r"(?:tensordesc<)?(?:tensor<|tensordesc<)?((?:\d+x)*)(!tt\.ptr<)?(?<![a-wyz.!])([fbisu][if]?\d\w*)"
)
_LOCATION = re.compile(rf"({_STRING}):(\d+):\d+|(#loc\d*)")
_MOST_RESULTS = 2**16

Locate = Callable[[str, int], Site | None]


def parse(text: str, locate: Locate) -> list[Operation]:
    """The module's functions. `locate` turns a file and a line into a site, or None to leave it out."""
    lines = [line.strip() for line in text.split("\n")]
    try:
        aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
        reader = _Reader(
            iter(line for line in lines if line and not line.startswith("#loc")), aliases, locate
        )
        module = reader.operation(next(reader.lines))
        return module.regions[0][0].operations
    except (StopIteration, IndexError, KeyError, ValueError, RecursionError) as error:
        raise UnreadableIR(f"Triton's IR could not be read: {error!r}") from error


class _Reader:
    def __init__(self, lines: Iterator[str], aliases: dict[str, str], locate: Locate) -> None:
        self.lines = lines
        self.aliases = aliases
        self.locate = locate
        self.numbers: dict[str, int] = {}
        """Of the latest value of each name. Sibling regions reuse names."""
        self.count = 0
        self.sites: dict[str, list[Site]] = {}

    def operation(self, line: str) -> Operation:
        start = _OPERATION.fullmatch(line)
        if start is None:
            raise ValueError(line)
        operands = [self.numbers[name] for name in _VALUE.findall(start["operands"])]
        successors = re.findall(r"\^\w+", start["successors"] or "")
        rest = start["rest"]
        regions = []
        if rest.endswith("({"):
            closing = "}, {"
            while closing == "}, {":
                blocks, closing = self.region()
                regions.append(blocks)
            rest = rest.removesuffix("({") + closing.removeprefix("})")
        end = _ENDING.fullmatch(rest)
        if end is None:
            raise ValueError(line)
        return Operation(
            start["name"],
            operands,
            [self.define(name) for name in _result_names(start["results"] or "")],
            successors,
            dict(_ATTRIBUTE.findall(end["attributes"])),
            regions,
            _types(end["inputs"]),
            _types(end["outputs"]),
            self.sites_of(end["location"]),
        )

    def region(self) -> tuple[list[Block], str]:
        """Its blocks, and the line that closes it."""
        blocks: list[Block] = []
        for line in self.lines:
            if line.startswith("}"):
                return blocks, line
            if line.startswith("^"):
                label = re.split(r"[(:]", line)[0]
                names = _ARGUMENT.findall(re.sub(_STRING, "", line))
                blocks.append(Block(label, [self.define(name) for name in names], []))
                continue
            if not blocks:
                blocks.append(Block("^bb0", [], []))
            blocks[-1].operations.append(self.operation(line))
        raise ValueError("a region does not end")

    def define(self, name: str) -> int:
        self.numbers[name] = self.count
        self.count += 1
        return self.numbers[name]

    def sites_of(self, location: str) -> list[Site]:
        """MLIR writes a callee's location before its caller's."""
        if location not in self.sites:
            found = []
            for file, line, alias in _LOCATION.findall(location):
                if alias:
                    found += self.sites_of(self.aliases[alias])
                    continue
                site = self.locate(path_from(file), int(line))
                if site:
                    found.append(site)
            self.sites[location] = found
        return self.sites[location]


def path_from(literal: str) -> str:
    """From a location's text, in which any byte outside ASCII is escaped."""
    raw = re.sub(rb"\\([0-9A-F]{2}|\\)", _unescape, literal.strip('"').encode())
    return raw.decode(errors="surrogateescape")


def _unescape(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())


def _result_names(text: str) -> list[str]:
    """`%a, %b` names two results, and so does `%a:2`, whose uses are `%a#0` and `%a#1`."""
    names = []
    for part in filter(None, text.split(", ")):
        name, _, count = part.partition(":")
        if count and int(count) > _MOST_RESULTS:
            raise ValueError(part)
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names


def _types(text: str) -> list[Type]:
    types = []
    for sizes, pointer, element in _TYPE.findall(text):
        shape = tuple(int(size) for size in sizes.split("x")[:-1])
        types.append(Type("*" + element if pointer else element, shape))
    return types
