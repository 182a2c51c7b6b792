"""A release's other dependencies: whatever this environment lacks goes in a cached folder beside it."""

import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.errors import HarnessError, UsageError
from harness.targets import cache
from harness.targets.index import Index, PipFailed, last_words

SHARED = ("torch", "triton")
"""Gigabytes each and tied to the machine, so releases use the installed ones unless the user pins others."""


def installed_version(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def applicable(requires: Iterable[str]) -> list[Requirement]:
    """The requirements that hold on this machine, with no extras asked for."""
    found = []
    for text in requires:
        with suppress(InvalidRequirement):
            requirement = Requirement(text)
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                requirement.marker = None
                found.append(requirement)
    return found


def is_met(requirement: Requirement) -> bool:
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def overlay(requires: Iterable[str], index: Index, pins: Sequence[str] = ()) -> tuple[Path, ...]:
    """The folders to put ahead of this environment so that it meets these requirements and pins."""
    pinned = {canonicalize_name(pin.name): pin for pin in map(_pin, pins)}
    needs = [r for r in applicable(requires) if canonicalize_name(r.name) not in (*SHARED, *pinned)]
    needs += pinned.values()
    if all(is_met(need) and not need.extras for need in needs):
        return ()
    wanted = sorted(map(str, needs))
    kept = [
        f"{name}=={version}" for name in SHARED if name not in pinned and (version := installed_version(name))
    ]

    def fill(draft: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            constraints, plan = Path(scratch, "constraints.txt"), Path(scratch, "plan.json")
            constraints.write_text("\n".join(kept))
            try:
                # A dry run says what is missing; a plain --target install would fetch torch again.
                index.pip(
                    "install", "--dry-run", "--quiet", "--report", plan, "--constraint", constraints, *wanted
                )
                missing = [item["metadata"] for item in json.loads(plan.read_text("utf-8"))["install"]]
                if exact := [f"{item['name']}=={item['version']}" for item in missing]:
                    index.pip("install", "--no-deps", "--no-compile", "--target", draft, *exact)
            except PipFailed as failure:
                raise HarnessError(
                    f"Could not install {', '.join(wanted)}:\n{last_words(str(failure))}\n"
                    "Without a network, pass --find-links with a folder that holds their wheels."
                ) from None

    present = [installed_version(need.name) for need in needs]
    name = "+".join(need.name for need in needs if not is_met(need)) or "extras"
    return (cache.entry(cache.location("dependencies", name, wanted, kept, present, sys.prefix), fill),)


def _pin(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise UsageError(f"{text!r} is not a requirement. Pin a dependency as in triton==3.6.0.") from None
