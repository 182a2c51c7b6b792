"""Installs a target once, and finds it in the cache from then on."""

import dataclasses
import importlib.metadata
import importlib.util
import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

import harness
from harness.errors import BrokenRelease, HarnessError, UsageError
from harness.suite.loading import HARNESS, Package
from harness.targets import build, cache, git, trees
from harness.targets.dependencies import installed_version, overlay
from harness.targets.index import Index, PipFailed, last_words
from harness.targets.release import Release
from harness.targets.spec import Spec


def package_named_by(spec: Spec) -> str | None:
    """The distribution that a target names by itself."""
    if spec.kind != "folder" and not (spec.kind == "git" and not spec.place):
        return spec.package
    folder = Path(spec.place or ".").resolve()
    if (folder / "__init__.py").is_file():
        return folder.name
    try:
        if declared := build.pyproject(folder).get("project", {}).get("name"):
            return declared
    except BrokenRelease:
        return None
    for metadata in folder.glob("*.dist-info"):
        return importlib.metadata.PathDistribution(metadata).name
    inside = [path.parent.name for path in (*folder.glob("*/__init__.py"), *folder.glob("src/*/__init__.py"))]
    inside = [name for name in inside if name not in ("tests", "test")]
    return inside[0] if len(inside) == 1 else None


@dataclass(frozen=True)
class Installer:
    package: Package
    index: Index

    def install(self, spec: Spec, pins: Sequence[str] = ()) -> Release:
        release: Release = getattr(self, f"_from_{spec.kind}")(spec)
        needs = () if release.in_place else release.requires
        label = " with ".join([release.label, ", ".join(pins)]) if pins else release.label
        return dataclasses.replace(
            release,
            label=label,
            dependencies=overlay(needs, self.index, pins),
            focus=tuple(self.package.focus),
        )

    def _from_impl(self, _: Spec) -> Release:
        return Release("impl", "impl", harness.__version__, HARNESS.parent, "impl", in_place=True)

    def _from_installed(self, _: Spec) -> Release:
        name = self.package.name
        owned = importlib.metadata.packages_distributions()
        own = [
            top for top, owners in owned.items() if canonicalize_name(name) in map(canonicalize_name, owners)
        ]
        module = self.package.module or (own[0] if len(own) == 1 else name.replace("-", "_"))
        found = importlib.util.find_spec(module.split(".")[0])
        if found is None:
            raise HarnessError(f"{name} is not installed here. Install it, or name a version or a folder.")
        root = Path(next(iter(found.submodule_search_locations or [found.origin or ""]))).parent
        metadata = next(iter(importlib.metadata.distributions(name=name)), None)
        return _described(Release(name, "installed", "", root, module, in_place=True), metadata)

    def _from_index(self, spec: Spec) -> Release:
        name = self.package.name
        exact = re.fullmatch(r"==([^=,*]+)", spec.wanted)
        version = Version(exact[1]) if exact else self._newest(spec.wanted)

        def fill(site: Path) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                archive = self._download(version, Path(scratch))
                build.install_archive(archive, site, self.index, self.package)

        # 1.10 and 1.10.0 are one release.
        plain = re.sub(r"(\.0)+(?=$|[a-z+]|\.[a-z])", "", str(version))
        return self._cached(f"{canonicalize_name(name)}-{plain}-index", "", None, fill)

    def _known(self) -> list[Version]:
        known = set(self.index.versions(self.package.name))
        if self.index.offline:
            pattern = re.escape(canonicalize_name(self.package.name)) + r"-(\d[^-]*)-index-\w+"
            known |= {Version(m[1]) for path in cache.entries() if (m := re.fullmatch(pattern, path.name))}
        return sorted(known)

    def _newest(self, wanted: str) -> Version:
        known = self._known()
        if not (matching := list(SpecifierSet(wanted).filter(known))):
            raise self.index.not_found(self.package.name, wanted, known)
        return max(matching)

    def _download(self, version: Version, folder: Path) -> Path:
        name = self.package.name
        fetch = ["download", "--no-deps", "--dest", str(folder), f"{name}=={version}"]
        try:
            self.index.pip(*fetch, "--only-binary=:all:")
        except PipFailed:
            if version not in (known := self._known()):
                raise self.index.not_found(name, f"=={version}", known) from None
            # pip asks an sdist for its metadata, which must not pull in a torch of its own.
            environment = build.tool_environment(["setuptools", *self.package.build_requires], self.index)
            try:
                self.index.pip(*fetch, "--no-build-isolation", environment=environment)
            except PipFailed:
                try:
                    self.index.pip(*fetch)
                except PipFailed as failure:
                    raise HarnessError(
                        f"{name} {version} could not be fetched:\n{last_words(str(failure))}"
                    ) from None
        return next(folder.iterdir())

    def _from_archive(self, spec: Spec) -> Release:
        archive = Path(spec.place)

        def fill(site: Path) -> None:
            build.install_archive(archive, site, self.index, self.package)

        return self._cached(archive.name, trees.fingerprint(archive.parent, [archive]), None, fill)

    def _from_folder(self, spec: Spec) -> Release:
        folder = Path(spec.place)
        files = trees.source_files(folder)
        base = (
            folder.parent if (folder / "__init__.py").is_file() and not build.is_project(folder) else folder
        )
        label = "working tree" if folder == Path.cwd().resolve() else base.name
        return self._from_tree(
            label, trees.fingerprint(base, files), lambda tree: trees.copy_files(base, files, tree)
        )

    def _from_git(self, spec: Spec) -> Release:
        label = f"git:{spec.wanted[:10] if re.fullmatch('[0-9a-f]{40}', spec.wanted) else spec.wanted}"
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) if spec.place else Path.cwd()
            commit = (
                git.fetch(spec.place, spec.wanted, folder)
                if spec.place
                else git.commit_of(folder, spec.wanted)
            )
            identity = commit + git.git(folder, "rev-parse", "--show-prefix")
            return self._from_tree(label, identity, lambda tree: git.export(folder, commit, tree))

    def _from_tree(self, label: str, identity: str, write: Callable[[Path], None]) -> Release:
        def fill(site: Path) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch))
                title = f"{self.package.name} {label}"
                build.install_tree(Path(scratch), title, site, self.index, self.package)

        return self._cached(canonicalize_name(self.package.name), identity, label, fill)

    def _cached(self, name: str, identity: str, label: str | None, fill: Callable[[Path], None]) -> Release:
        # Compiled code is tied to the Python and the torch that it was built with.
        machine = (sys.implementation.cache_tag, sysconfig.get_platform(), installed_version("torch"))
        root = cache.entry(cache.location("releases", name, identity, machine), fill)
        module = self.package.module or trees.module_of(root, self.package.name)
        if module is None:
            raise UsageError(
                f"Cannot tell which module is {self.package.name} in {label or name}, which holds: "
                f"{', '.join(trees.importable_names(root)) or 'no Python code'}. Name it with --package."
            )
        found = list(importlib.metadata.distributions(path=[str(root)]))
        own = [each for each in found if canonicalize_name(each.name) == canonicalize_name(self.package.name)]
        release = _described(Release(self.package.name, "", "", root, module), next(iter(own or found), None))
        return dataclasses.replace(release, label=label or release.version or name)


def _described(release: Release, metadata: importlib.metadata.Distribution | None) -> Release:
    if metadata is None:
        return release
    return dataclasses.replace(
        release,
        version=metadata.version,
        requires=tuple(metadata.requires or ()),
        requires_python=(metadata.metadata.get_all("Requires-Python") or [""])[0],
    )
