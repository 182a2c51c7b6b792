"""Barriers, shuffles, votes and reductions."""

from harness.device.ptx.builder import ALL_LANES, Builder, Flag, Opcode, Slot, integer_type
from harness.device.ptx.instructions.integers import EQUAL, GREATER
from harness.device.ptx.instructions.registry import translates

SHUFFLES = ("up", "down", "bfly", "idx")
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_WAIT, _ONLY_ARRIVE, _COUNT_VOTES = range(3)
"""All as in the executor."""


def sync_warp(b: Builder) -> None:
    b.emit("sync_warp", [], [b.constant(ALL_LANES)])


def value_of_lane(b: Builder, value: Slot, lanes: Slot) -> Slot:
    found = b.temporary()
    b.emit(
        "shuffle",
        [found],
        [value, lanes, b.constant(31), b.constant(ALL_LANES)],
        variant=SHUFFLES.index("idx"),
    )
    return found


def _verdict(b: Builder, name: str, votes: Slot, voters: Slot) -> Slot:
    """From a count of votes, or from a mask of them."""
    if name in ("popc", "ballot"):
        return votes
    unanimous = b.compute("compare", "u32", votes, voters, variant=EQUAL)
    if name in ("all", "and"):
        return unanimous
    some = b.compute("compare", "u32", votes, b.constant(0), variant=GREATER)
    if name == "uni":
        return b.compute("or", "pred", unanimous, b.compute("xor", "pred", some, b.constant(1)))
    return some


@translates("bar", "barrier")
def barrier(b: Builder, opcode: Opcode, *operands: str) -> None:
    opcode.take("cta")
    flags = Flag.ALIGNED * bool(opcode.take("aligned") or opcode.name == "bar")
    kind = opcode.take("warp", "arrive", "red")
    opcode.take("sync")
    if kind == "warp":
        b.emit("sync_warp", [], [b.read(*operands)])
        return
    vote = b.read(operands[-1]) if kind == "red" else b.constant(0)
    number, *count = operands[1:-1] if kind == "red" else operands
    sources = [b.read(number), b.read(*count) if count else b.constant(0), vote, b.constant(ALL_LANES)]
    if kind != "red":
        b.emit("barrier", [], sources, flags, variant=_ONLY_ARRIVE if kind else _WAIT)
        return
    votes, voters = b.temporary(), b.temporary()
    b.emit("barrier", [votes, voters], sources, flags, variant=_COUNT_VOTES)
    b.finish(operands[0], _verdict(b, opcode.take("popc", "and", "or"), votes, voters))


@translates("shfl")
def shuffle(
    b: Builder, opcode: Opcode, target: str, value: str, lane: str, segments: str, members: str
) -> None:
    opcode.take("sync")
    sources = map(b.read, (value, lane, segments, members))
    b.emit(
        "shuffle",
        map(b.target, target.split("|")[:2]),
        sources,
        variant=SHUFFLES.index(opcode.take(*SHUFFLES)),
    )


def _ballot(b: Builder, vote: Slot, members: str) -> tuple[Slot, Slot]:
    found = b.temporary(), b.temporary()
    b.emit("ballot", found, [vote, b.read(members)])
    return found


@translates("vote")
def vote(b: Builder, opcode: Opcode, target: str, source: str, members: str) -> None:
    opcode.take("sync")
    name = opcode.take("all", "any", "uni", "ballot")
    b.finish(target, _verdict(b, name, *_ballot(b, b.read(source), members)))


@translates("activemask")
def active_lanes(b: Builder, opcode: Opcode, target: str) -> None:
    b.finish(target, b.read("activemask"))


@translates("match")
def match(b: Builder, opcode: Opcode, target: str, source: str, members: str) -> None:
    opcode.take("sync")
    alike = b.temporary()
    b.emit("match", [alike], [b.read(source), b.read(members)], type=integer_type(opcode.type))
    mask, _, predicate = target.partition("|")
    if opcode.take("any", "all") == "all":
        everyone, _ = _ballot(b, b.constant(1), members)
        agree = b.compute("compare", "u32", alike, everyone, variant=EQUAL)
        b.compute("move", "pred", agree, to=b.target(predicate or "_"))
        alike = b.compute("select", "u32", alike, b.constant(0), agree)
    b.finish(mask, alike)


@translates("redux", of_floats=False)
def reduce(b: Builder, opcode: Opcode, target: str, source: str, members: str) -> None:
    opcode.take("sync")
    variant = _REDUCTIONS.index(opcode.take(*_REDUCTIONS))
    sources = [b.read(source), b.read(members)]
    b.emit("reduce", [b.target(target)], sources, type=integer_type(opcode.type), variant=variant)


@translates("elect")
def elect(b: Builder, opcode: Opcode, target: str, members: str) -> None:
    opcode.take("sync")
    leader, predicate = target.split("|")
    lane = b.read("%laneid")
    first = b.temporary()
    b.emit("reduce", [first], [lane, b.read(members)], type=32, variant=_REDUCTIONS.index("min"))
    b.compute("move", "u32", first, to=b.target(leader))
    b.finish(predicate, b.compute("compare", "u32", first, lane, variant=EQUAL))
