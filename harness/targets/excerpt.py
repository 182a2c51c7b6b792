"""One module of a release that no longer builds or imports as a whole: a binding's `source_only`."""

import shutil
from pathlib import Path

from harness.common.errors import BrokenRelease, UsageError
from harness.suite.loading import Package
from harness.targets import trees


def is_wanted(package: Package) -> bool:
    return any(binding.source_only for binding in package.bindings)


def copy(tree: Path, title: str, site: Path, package: Package) -> None:
    """The packages above the module are left without their `__init__.py`, so that none of them runs."""
    homes = [home for home in (tree / "src", tree, tree / "python", tree / "lib") if home.is_dir()]
    module = package.module or trees.module_of(homes[0], package.name)
    if not module:
        raise UsageError(f"Cannot tell which module of {title} to take. Give its binding a `module`.")
    folder = module.replace(".", "/")
    names = [folder, f"{folder}.py"]
    found = [(home / name, site / name) for home in homes for name in names if (home / name).exists()]
    if not found:
        raise BrokenRelease(f"{title} has no module {module}, which its binding names.")
    source, place = found[0]
    place.parent.mkdir(parents=True, exist_ok=True)
    (trees.copy_tree if source.is_dir() else shutil.copyfile)(source, place)
    for metadata in [*tree.glob("PKG-INFO"), *tree.glob("*.dist-info/METADATA")][:1]:
        (site / "release.dist-info").mkdir()
        shutil.copyfile(metadata, site / "release.dist-info/METADATA")
