"""Chooses the versions of a release's dependencies, whatever they ask of torch and Triton.

pip has no way to overrule a requirement. Given one that pins another torch, it fails, or downloads every
older version in search of one that does not. So pip is asked for one level of dependencies at a time, and the
requirements on the shared packages are left out in between.
"""

import importlib.metadata
import json
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.report.formatting import listed
from harness.targets.index import Index
from harness.targets.pip import PipFailed

NEEDED_BY_WORKERS = ("ml-dtypes>=0.5",)
"""Libraries that a worker imports beside the release, and that need others which a release may pin."""
_MOST_ROUNDS = 30
_MOST_STEPS_FOR_TORCH = 6
_MOST_STEPS_FOR_A_CONFLICT = 30
_NO_FLOOR = Version("0")


@dataclass(frozen=True)
class Choice:
    pin: str
    """What installs exactly this."""
    version: str
    requires: Sequence[str]


def installed_version(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def applicable(requires: Iterable[str], extras: Collection[str] = ()) -> list[Requirement]:
    """The requirements that hold on this machine, with these extras asked for."""
    found = []
    for text in requires:
        with suppress(ValueError):  # Not a requirement, or a marker that cannot be evaluated.
            requirement = Requirement(text)
            marker, requirement.marker = requirement.marker, None
            if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                found.append(requirement)
    return found


def is_met(requirement: Requirement) -> bool:
    version = None if requirement.url else installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def resolve(needs: Sequence[Requirement], shared: Mapping[str, str], index: Index) -> list[str]:
    """The pins of what this environment lacks. The `shared` versions stay, whoever asks for others."""
    chosen = _choose(needs, shared, index)
    for need in map(Requirement, NEEDED_BY_WORKERS):
        if canonicalize_name(need.name) not in chosen and (older := _to_go_with(chosen, need, index)):
            chosen[need.name] = older
    return [each.pin for each in chosen.values()]


def _choose(needs: Sequence[Requirement], shared: Mapping[str, str], index: Index) -> dict[str, Choice]:
    with suppress(PipFailed):
        chosen = _level_by_level(needs, shared, index)
        if chosen is not None:
            return chosen
    # pip can search further, as long as nothing asks for another torch, or say why no versions go together.
    index.show("searching for versions that go together")
    kept = [f"{name}=={version}" for name, version in shared.items() if version]
    return {name: each for name, each in _ask_pip(needs, kept, index).items() if name not in shared}


def _to_go_with(chosen: Mapping[str, Choice], need: Requirement, index: Index) -> Choice | None:
    """Another version of an installed library, if that one does not work with the chosen versions."""
    requires = applicable(importlib.metadata.requires(need.name) or ()) if is_met(need) else []
    replaced = [(chosen[name], each) for each in requires if (name := canonicalize_name(each.name)) in chosen]
    if all(_suits(choice, each) for choice, each in replaced):
        return None
    index.show(f"choosing {need.name}, to go with {', '.join(choice.pin for choice, _ in replaced)}")
    found = _ask_pip([need], [f"{each.name}=={choice.version}" for choice, each in replaced], index)
    return found.get(canonicalize_name(need.name))


def _level_by_level(
    needs: Sequence[Requirement], shared: Mapping[str, str], index: Index
) -> dict[str, Choice] | None:
    chosen: dict[str, Choice] = {}
    for _ in range(_MOST_ROUNDS):
        wanted = _wanted(needs, chosen, shared)
        lacking = [
            each
            for name, each in wanted.items()
            if not (_suits(chosen[name], each) if name in chosen else is_met(each))
        ]
        if not lacking:
            return {name: each for name, each in chosen.items() if name in wanted}
        index.show(f"choosing {listed((each.name for each in lacking), 4)}")
        try:
            found = _ask_pip(lacking, [], index, "--no-deps", "--ignore-installed")
        except PipFailed as failure:
            if not failure.unmet:
                raise
            chosen |= _asking_less_of(canonicalize_name(failure.unmet), wanted, chosen, index)
            continue
        chosen |= {
            name: _for_the_shared(wanted[name], each, shared, index)
            for name, each in found.items()
            if name in wanted
        }
    return None


def _suits(choice: Choice, requirement: Requirement) -> bool:
    return requirement.specifier.contains(choice.version, prereleases=True)


def _wanted(
    needs: Sequence[Requirement], chosen: Mapping[str, Choice], shared: Collection[str]
) -> dict[str, Requirement]:
    """All that these need, as far as versions are chosen, with each package's requirements merged."""
    wanted: dict[str, Requirement] = {}
    pending = list(needs)
    while pending:
        need = pending.pop()
        name: str = canonicalize_name(need.name)
        if name in shared:
            continue
        is_news = name not in wanted or not need.extras <= wanted[name].extras
        merged = wanted.setdefault(name, Requirement(need.name))
        merged.specifier &= need.specifier
        merged.extras |= need.extras
        merged.url = merged.url or need.url
        if is_news and name in chosen:
            pending += applicable(chosen[name].requires, merged.extras)
        elif is_news and merged.extras and is_met(need):
            pending += applicable(importlib.metadata.requires(name) or (), merged.extras)
    return wanted


def _asking_less_of(
    unmet: str, wanted: Mapping[str, Requirement], chosen: Mapping[str, Choice], index: Index
) -> dict[str, Choice]:
    """No version of `unmet` suits all. This is an older version of the package that needs the latest."""
    floors = {name: _floor(each.requires, unmet) for name, each in chosen.items() if name in wanted}
    name = max(floors, key=floors.__getitem__, default=None)
    if name and floors[name] > _NO_FLOOR:
        for older in islice(_older(wanted[name], chosen[name], index), _MOST_STEPS_FOR_A_CONFLICT):
            if _floor(older.requires, unmet) < floors[name]:
                return {name: older}
    raise PipFailed(f"No version of {unmet} suits all that need it.")


def _for_the_shared(need: Requirement, newest: Choice, shared: Mapping[str, str], index: Index) -> Choice:
    """A package that is built for each torch, like torchvision, has a version for the installed one."""
    versions = chain([newest], islice(_older(need, newest, index), _MOST_STEPS_FOR_TORCH))
    return next((each for each in versions if not _is_ahead(each, shared)), newest)


def _older(need: Requirement, choice: Choice, index: Index) -> Iterator[Choice]:
    """The versions before this one that meet the requirement, latest first."""
    while not need.url:
        older = Requirement(need.name)
        older.specifier = need.specifier & f"<{choice.version.partition('+')[0]}"
        index.show(f"choosing {need.name} before {choice.version}")
        try:
            (choice,) = _ask_pip([older], [], index, "--no-deps", "--ignore-installed").values()
        except PipFailed:
            return
        yield choice


def _is_ahead(choice: Choice, shared: Mapping[str, str]) -> bool:
    """Whether it needs a later torch or Triton than the one that it would get."""
    unmet = [str(need) for need in applicable(choice.requires) if not is_met(need)]
    return any(_floor(unmet, name) > Version(version) for name, version in shared.items() if version)


def _floor(requires: Iterable[str], name: str) -> Version:
    """The earliest version of a package that these requirements allow."""
    floor = _NO_FLOOR
    for need in applicable(requires):
        for clause in need.specifier if canonicalize_name(need.name) == name else ():
            if clause.operator in ("==", ">=", ">", "~="):
                floor = max(floor, Version(clause.version.removesuffix(".*")))
    return floor


def _ask_pip(
    needs: Sequence[Requirement], kept: Sequence[str], index: Index, *flags: str
) -> dict[str, Choice]:
    """What it would install. A plain `--target` install would fetch torch again."""
    direct = {canonicalize_name(need.name): f"{need.name} @ {need.url}" for need in needs if need.url}
    asked = [direct.get(canonicalize_name(need.name), str(need)) if flags else str(need) for need in needs]
    with tempfile.TemporaryDirectory() as scratch:
        constraints, plan = Path(scratch, "constraints.txt"), Path(scratch, "plan.json")
        constraints.write_text("\n".join(kept))
        index.pip(
            "install", "--dry-run", "--quiet", "--report", plan, "--constraint", constraints, *flags, *asked
        )
        found = [item["metadata"] for item in json.loads(plan.read_text("utf-8"))["install"]]
    names = [canonicalize_name(each["name"]) for each in found]
    return {
        name: Choice(
            direct.get(name, f"{each['name']}=={each['version']}"),
            each["version"],
            each.get("requires_dist", ()),
        )
        for name, each in zip(names, found, strict=True)
    }
