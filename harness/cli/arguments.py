"""Every command and flag."""

import argparse
import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import harness
from harness.cases.modes import OPT_IN
from harness.common.choices import BUILD_LIMIT, CHECKS, STEPS
from harness.device import cards

FORMATS = ("terminal", "json", "markdown", "junit", "html", "annotations")
_TARGETS = (
    "A target is a version (1.10.2), a requirement (name==1.2), latest, a wheel, an sdist, a folder, "
    "git:REF, git+URL@REF, installed, or a name that `harness list` gives as a target. Exit status: 0 done; "
    "1 a gate or a check failed; 2 wrong usage or configuration; 3 the question could not be answered."
)


def _some_of(choices: Sequence[str], text: str) -> list[str]:
    named = [name.strip().lower() for name in text.split(",")]
    unknown = [name for name in named if name not in choices]
    if unknown:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
    return [name for name in choices if name in named]


def _checks(text: str) -> list[str]:
    return _some_of(CHECKS, text)


def _modes(text: str) -> list[str]:
    return _some_of(list(OPT_IN), text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*s?", text) or not 0 < float(text.rstrip("s")) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text.rstrip("s"))


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 10000")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d+)/(\d+)", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, such as 2/4")
    return int(parts[1]), int(parts[2])


def _selection(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--package", metavar="NAME", help="the distribution (default: from the targets or the configuration)")
    add(
        "--suite", metavar="PATH", type=Path, action="append", default=[], help="a further suite (repeatable)"
    )
    add("--op", metavar="GLOB", action="append", default=[], help="only these ops (repeatable)")
    add("--device", choices=("auto", "cpu", "cuda"), type=str.lower, default="auto")
    _architecture(command)
    _sources(command)


def _architecture(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--architecture",
        choices=list(cards.CARDS),
        type=str.lower,
        default=cards.DEFAULT,
        help="the card that the CPU answers as, without a GPU (default: %(default)s)",
    )


def _sources(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--find-links",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="a folder of wheels or sdists",
    )
    add("--offline", action="store_true", help="use only the cache and --find-links")
    add(
        "--build-limit",
        metavar="SECONDS",
        type=_seconds,
        default=BUILD_LIMIT,
        help=f"leave a CUDA extension unchecked if compiling it takes longer (default: {BUILD_LIMIT:.0f})",
    )


def _with_flag(flag: str, value: str) -> list[str]:
    return [flag, value]


def _programs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--script",
        metavar="PATH",
        action="append",
        help="run this script or notebook on each target, and check its calls; quote it with its arguments",
    )
    add(
        "--steps",
        metavar="N",
        type=_count,
        default=STEPS,
        help=f"stop a script after this many optimizer steps (default: {STEPS})",
    )
    add(
        "--pytest",
        metavar="PATH",
        action="append",
        help="run these tests against each target, and check their calls; also a node id",
    )
    for flag, metavar in (
        ("-k", "EXPRESSION"),
        ("-m", "MARKS"),
        ("--deselect", "NODE"),
        ("--ignore", "PATH"),
    ):
        add(
            flag,
            dest="selection",
            metavar=metavar,
            action="append",
            type=functools.partial(_with_flag, flag),
            help="as in pytest",
        )
    add("--calls", metavar="FILE", action="append", help="check the calls that `harness record` saved")


def _program(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--target", metavar="TARGET", help="import this release of a package")
    add("--package", metavar="NAME", help="the distribution (default: from the target)")
    add(
        "--with",
        dest="pins",
        metavar="PIN",
        action="append",
        default=[],
        help="a further dependency of TARGET",
    )
    _architecture(command)
    _sources(command)
    add("-m", dest="module", metavar="MODULE", nargs=argparse.REMAINDER, help="in place of SCRIPT")
    add("command", metavar="SCRIPT [ARG ...]", nargs=argparse.REMAINDER)


def _search(command: argparse.ArgumentParser) -> None:
    _selection(command)
    _programs(command)
    add = command.add_argument
    add("--only", metavar="CHECKS", type=_checks, default=list(CHECKS), help=f"some of {','.join(CHECKS)}")
    add("--seed", metavar="N", type=int, default=0, help="the same seed gives the same cases (default: 0)")
    add("--cases", metavar="N", type=_count, default=2, help="cases for each input class (default: 2)")
    add(
        "--budget", metavar="SECONDS", type=_seconds, help="stop after this long, start-up and tests included"
    )
    add("--modes", metavar="MODES", type=_modes, default=[], help=f"also call ops under {','.join(OPT_IN)}")
    add("--deep", action="store_true", help="also run a case past 2^31 elements; a CPU checks its addresses")
    add(
        "--jobs",
        metavar="N",
        type=_count,
        help="ops to check at once (default: by the cores); timing runs alone",
    )
    add("--shard", metavar="K/N", type=_shard, help="do the Kth of N shares of the ops; see `harness merge`")
    add("--out", metavar="DIR", type=Path, help="where report.json goes (default: reports/PACKAGE/OLD__NEW)")
    add("--all", action="store_true", help="print every finding")


def _pair(command: argparse.ArgumentParser) -> None:
    _search(command)
    add = command.add_argument
    add(
        "--threshold",
        metavar="[OP:]METRIC=N%",
        action="append",
        default=[],
        help="the change that counts (repeatable)",
    )
    add("--no-causes", dest="explain", action="store_false", help="do not look for the hunks behind findings")
    add(
        "--full",
        action="store_true",
        help="run every test, with no short pass for unchanged ops and no cached results",
    )
    add("--fail-fast", action="store_true", help="stop at the first confirmed regression, and find its cause")
    add("--cold-start", action="store_true", help="time first calls from an empty compile cache")
    add(
        "--old-with",
        metavar="PIN",
        action="append",
        default=[],
        help="pin a dependency of OLD, as in triton==3.6.0",
    )
    add("--new-with", metavar="PIN", action="append", default=[], help="the same for NEW")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="harness",
        description="What a new release of a kernel package broke, and what it sped up or slowed down.",
        epilog=_TARGETS,
    )
    top.add_argument("--version", action="version", version=f"kernel-harness {harness.__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: str, summary: str, epilog: str | None = _TARGETS) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        made.set_defaults(run=run)
        return made

    compare = command("compare", "compare:compare", "compare two targets, or each successive pair of several")
    compare.add_argument("old", metavar="OLD")
    compare.add_argument("new", metavar="NEW", nargs="+")
    _pair(compare)

    gate = command("gate", "compare:gate", "compare, and fail on a regression")
    gate.add_argument(
        "old",
        metavar="OLD",
        nargs="?",
        help="a target or a pytest-benchmark JSON file (default: the merge base)",
    )
    gate.add_argument("new", metavar="NEW", nargs="?", help="likewise (default: the working tree)")
    gate.add_argument("--report", metavar="PATH", type=Path, help="judge a saved report instead")
    gate.add_argument(
        "--base-policy", action="store_true", help="use OLD's [tool.harness] and suites; OLD is a git ref"
    )
    gate.add_argument(
        "--fill-cache",
        action="store_true",
        help="only run HEAD's tests, and cache their results for later gates",
    )
    _pair(gate)

    check = command("check", "compare:check", "check one target against the oracles")
    check.add_argument("target", metavar="TARGET")
    _search(check)

    run = command("run", "run:run", "run a program that was written for a GPU on the CPU, with checks", None)
    run.add_argument(
        "--profile", action="store_true", help="print each kernel's launches, bytes and resources"
    )
    run.add_argument("--trace-writes", action="store_true", help="keep what `harness.debug.last_write` tells")
    _program(run)

    record = command("record", "record:record", "save a program's calls into a package, for --calls", None)
    record.add_argument("--out", metavar="FILE", type=Path, required=True, help="where the recording goes")
    _program(record)

    report = command("report", "report:report", "show a saved report", None)
    report.add_argument(
        "path", metavar="PATH", type=Path, nargs="?", help="a report or its folder (default: the latest)"
    )
    report.add_argument("--format", choices=FORMATS, type=str.lower, default="terminal")
    report.add_argument("--all", action="store_true", help="print every finding")

    merge = command(
        "merge", "merge:merge", "join the shards of a run; `gate --report` judges the result", None
    )
    merge.add_argument("shards", metavar="PATH", type=Path, nargs="+", help="each shard's report or folder")
    merge.add_argument("--out", metavar="DIR", type=Path, help="where the joined report goes")

    replay = command("replay", "compare:replay", "run one finding's case on a target; fails if that is wrong")
    replay.add_argument("id", metavar="ID", help="as `harness report --all` lists it")
    replay.add_argument("target", metavar="TARGET")
    replay.add_argument(
        "--report", metavar="PATH", type=Path, help="the report that has it (default: the latest)"
    )
    _selection(replay)

    bisect = command("bisect", "bisect:bisect", "find the first bad release or commit", None)
    bisect.add_argument("good", metavar="GOOD", nargs="?", help="a version, or git:REF")
    bisect.add_argument("bad", metavar="BAD", nargs="?", help="a later one")
    bisect.add_argument(
        "--report",
        metavar="PATH",
        type=Path,
        help="start from this report's cases, and by default its two sides",
    )
    bisect.add_argument("--finding", metavar="ID", default="*", help="only this regression (an id or a glob)")
    bisect.add_argument(
        "--only", metavar="CHECKS", type=_checks, default=["numerics"], help="default: numerics"
    )
    bisect.add_argument("--seed", metavar="N", type=int, default=0)
    bisect.add_argument("--cases", metavar="N", type=_count, default=2)
    _selection(bisect)
    _programs(bisect)

    history = command("history", "compare:history", "every op across a range of releases or commits", None)
    history.add_argument("first", metavar="FIRST", help="a version, or git:REF")
    history.add_argument("last", metavar="LAST", help="a later one")
    _selection(history)
    _programs(history)
    add = history.add_argument
    add(
        "--only", metavar="CHECKS", type=_checks, default=["numerics", "performance"], help="or just numerics"
    )
    add("--seed", metavar="N", type=int, default=0)
    add("--cases", metavar="N", type=_count, default=2, help="cases for each input class (default: 2)")
    add("--jobs", metavar="N", type=_count, help="ops to check at once")
    add("--full", action="store_true", help="no short pass for unchanged ops, and no reused outcomes")
    add("--shard", metavar="K/N", type=_shard, help="do the Kth of N shares of the releases")
    add("--out", metavar="DIR", type=Path, help="where it is saved (default: reports/PACKAGE/history)")
    add("--all", action="store_true", help="list every op's bugs")

    init = command("init", "compare:init", "set this project up to be gated on its own tests", None)
    init.add_argument("--package", metavar="NAME", help="the distribution (default: from the project)")
    init.add_argument(
        "--action",
        metavar="OWNER/REPO@REF",
        default="OWNER/kernel-harness@main",
        help="where the Action lives",
    )
    _sources(init)

    listing = command("list", "housekeeping:list_ops", "list the ops and the packages bound to them", None)
    listing.add_argument(
        "--suite", metavar="PATH", type=Path, action="append", default=[], help="a further suite"
    )

    cache = command("cache", "housekeeping:cache", "show or prune the cache of installed releases", None)
    cache.add_argument(
        "--prune", metavar="GLOB", nargs="?", const="*", help="remove these entries (default: all)"
    )
    return top
