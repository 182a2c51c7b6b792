"""A release's other dependencies: whatever this environment lacks goes in a cached folder beside it."""

import importlib.metadata
import importlib.util
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.common.errors import HarnessError, UsageError
from harness.report.formatting import listed
from harness.targets import cache, lease
from harness.targets.index import Index
from harness.targets.pip import PipFailed, last_words
from harness.targets.repair import DamagedCache
from harness.targets.resolving import NEEDED_BY_WORKERS, applicable, installed_version, is_met, resolve
from harness.targets.toolchain import TRITON

SHARED = ("torch", "triton")
"""Gigabytes each and tied to the machine, so releases use the installed ones unless the user pins others."""
_TRITON_FOR_TORCH = {"2.11": "triton==3.6.*", "2.13": "triton==3.7.*", "2.14": "triton==3.8.*"}
_PIN_ONE = "They do not go together. Pin one of them with --old-with or --new-with."
_ANY_TRITON = TRITON.requirement


def has_triton() -> bool:
    """Under any distribution's name: those for ROCm and XPU have their own."""
    return importlib.util.find_spec("triton") is not None


def lacking_triton(index: Index) -> tuple[Path, ...]:
    """A folder with Triton, if none is installed, as beside a CPU build of torch, and one can be had."""
    if has_triton() or sys.platform != "linux":
        return ()
    torch = ".".join((installed_version("torch") or "").split(".")[:2])
    try:
        return overlay([], index, [_TRITON_FOR_TORCH.get(torch, _ANY_TRITON)])
    except DamagedCache:
        raise
    except HarnessError:
        return ()


def overruled(requires: Iterable[str], pins: Sequence[str]) -> list[Requirement]:
    """What a release asks of torch and Triton that the installed ones, which it gets, do not meet."""
    shared = {name for name in SHARED if installed_version(name)}
    shared -= {canonicalize_name(_pin(pin).name) for pin in pins}
    return [r for r in applicable(requires) if canonicalize_name(r.name) in shared and not is_met(r)]


def overruled_in(folders: Sequence[Path], pins: Sequence[str]) -> list[tuple[str, Requirement]]:
    """The same for the packages in these folders, each with its name and version."""
    found = importlib.metadata.distributions(path=list(map(str, folders)))
    return [
        (f"{each.name} {each.version}", need)
        for each in found
        for need in overruled(each.requires or (), pins)
    ]


def overlay(requires: Iterable[str], index: Index, pins: Sequence[str] = ()) -> tuple[Path, ...]:
    """The folders to put ahead of this environment so that it meets these requirements and pins."""
    pinned = {canonicalize_name(pin.name): pin for pin in map(_pin, pins)}
    needs = [r for r in applicable(requires) if canonicalize_name(r.name) not in (*SHARED, *pinned)]
    needs += pinned.values()
    if all(is_met(need) and not need.extras for need in needs):
        return ()
    wanted = sorted(map(str, needs))
    # Another torch brings the Triton that it was built for.
    shared = [] if "torch" in pinned else [name for name in SHARED if name not in pinned]
    installed = {name: installed_version(name) or "" for name in shared}
    # pip does not know a build of Triton by another name.
    kept = {
        name: version for name, version in installed.items() if version or (name == "triton" and has_triton())
    }

    def fill(draft: Path) -> None:
        try:
            exact = resolve(needs, kept, index)
            if exact:
                index.show(f"fetching {listed(exact, 4)}")
                index.install(draft, *exact)
                _remove_backports(draft)
        except PipFailed as failure:
            if failure.unmet:
                index.listing(failure.unmet).require_whole()
            is_conflict = "ResolutionImpossible" in str(failure)
            advice = (
                _PIN_ONE
                if is_conflict
                else "Without a network, pass --find-links with a folder that holds their wheels."
            )
            raise HarnessError(
                f"Could not install {listed(wanted, 4)}:\n{last_words(str(failure))}\n{advice}"
            ) from None

    present = [installed_version(need.name) for need in needs]
    name = "+".join(need.name for need in needs if not is_met(need)) or "extras"
    place = cache.location("dependencies", name, wanted, kept, present, NEEDED_BY_WORKERS, sys.prefix)
    return (lease.held(place, fill),)


def _remove_backports(folder: Path) -> None:
    """Such as `argparse`. In site-packages the standard library would hide them, and here they hide it."""
    for path in list(folder.iterdir()):
        if path.name in sys.stdlib_module_names and path.is_dir():
            shutil.rmtree(path)
        elif path.suffix == ".py" and path.stem in sys.stdlib_module_names:
            path.unlink()


def _pin(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise UsageError(f"{text!r} is not a requirement. Pin a dependency as in triton==3.6.0.") from None
