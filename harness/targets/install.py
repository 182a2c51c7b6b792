"""Installs a target once, and finds it in the cache from then on."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

import harness
from harness.common.errors import BrokenRelease, HarnessError, UsageError, without_credentials
from harness.suite.loading import HARNESS, Package, Suites
from harness.targets import build, cache, excerpt, git, lease, trees
from harness.targets.dependencies import SHARED, lacking_triton, overlay, overruled, overruled_in
from harness.targets.download import download
from harness.targets.extensions import toolkit
from harness.targets.index import Index
from harness.targets.release import ORIGIN, Release
from harness.targets.resolving import installed_version
from harness.targets.spec import Origin, Spec
from harness.targets.uv_settings import unread_index

_LAYOUT = 2
"""Raise it when installing the same release gives other files, so that an earlier entry is not used."""


def package_named_by(spec: Spec) -> str | None:
    """The distribution that a target names by itself."""
    if spec.kind is not Origin.FOLDER and not (spec.kind is Origin.GIT and not spec.place):
        return spec.package
    folder = Path(spec.place or ".").resolve()
    if (folder / "__init__.py").is_file():
        return folder.name
    try:
        declared = build.pyproject(folder).get("project", {}).get("name")
        if declared:
            return declared
    except BrokenRelease:
        return None
    for metadata in folder.glob("*.dist-info"):
        return importlib.metadata.PathDistribution(metadata).name
    inside = [path.parent.name for path in (*folder.glob("*/__init__.py"), *folder.glob("src/*/__init__.py"))]
    inside = [name for name in inside if name not in trees.NOT_PACKAGES]
    if len(inside) == 1:
        return inside[0]
    like_folder = (name for name in inside if canonicalize_name(name) == canonicalize_name(folder.name))
    return next(like_folder, None) or build.name_in_setup(folder)


def label_of(spec: Spec) -> str:
    """What a report calls a target, as far as that is known before it is installed."""
    if spec.kind is Origin.GIT:
        return f"git:{spec.wanted[:10] if re.fullmatch('[0-9a-f]{40}', spec.wanted) else spec.wanted}"
    if spec.kind is Origin.INDEX:
        return spec.wanted.removeprefix("==") or "latest"
    if spec.place:
        return "working tree" if Path(spec.place) == Path.cwd().resolve() else Path(spec.place).name
    return "installed" if spec.kind is Origin.INSTALLED else spec.package or ""


def install_target(
    spec: Spec, suites: Suites, index: Index, pins: Sequence[str] = (), requires: Sequence[str] = ()
) -> Release:
    """`spec` has its package decided. `requires` count as the release's own, which `pins` overrule."""
    return Installer(suites.package(spec.package or ""), index).install(spec, pins, requires)


@dataclass(frozen=True)
class Installer:
    package: Package
    index: Index

    def install(self, spec: Spec, pins: Sequence[str] = (), requires: Sequence[str] = ()) -> Release:
        unread = unread_index() if not self.index.offline else ""
        try:
            release = self._install(spec, pins, requires)
        except HarnessError as error:
            if type(error) is HarnessError and unread:
                raise HarnessError(f"{error}\n{unread}") from None
            raise
        if unread and spec.kind is Origin.INDEX:
            return dataclasses.replace(release, notices=(*release.notices, unread))
        return release

    def _install(self, spec: Spec, pins: Sequence[str], requires: Sequence[str]) -> Release:
        by_origin = {
            Origin.INDEX: self._from_index,
            Origin.ARCHIVE: self._from_archive,
            Origin.FOLDER: self._from_folder,
            Origin.GIT: self._from_git,
            Origin.INSTALLED: self._from_installed,
            Origin.DECLARED: self._from_declared,
        }
        if canonicalize_name(self.package.name) in SHARED:
            return self._toolchain(spec, pins, by_origin[spec.kind])
        release = by_origin[spec.kind](spec)
        needs = () if release.in_place or excerpt.is_wanted(self.package) else release.requires
        label = f"{release.label} with {without_credentials(', '.join(pins))}" if pins else release.label
        dependencies = overlay([*needs, *requires], self.index, pins)
        asked = [
            *((release.title, need) for need in overruled(needs, pins)),
            *overruled_in(dependencies, pins),
        ]
        unmet = [
            f"{title} asks for {need}, and gets the installed {installed_version(need.name)}. "
            f"To give it its own, pass '{need}' to --old-with or --new-with."
            for title, need in asked
        ]
        builds_cuda = release.builds_cuda()
        wants_cuda = builds_cuda or (not self.package.on_host and release.mentions_cuda())
        nvcc = ""
        try:
            nvcc = toolkit.obtain(self.index).nvcc if builds_cuda else ""
        except HarnessError as error:
            unmet.append(f"The CUDA extensions of {release.title} cannot be built: {error}.")
        if wants_cuda and not any((folder / "triton").is_dir() for folder in dependencies):
            dependencies += lacking_triton(self.index)
        return dataclasses.replace(
            release,
            label=label,
            dependencies=dependencies,
            focus=tuple(self.package.focus),
            wants_cuda=wants_cuda,
            nvcc=nvcc,
            notices=(*release.notices, *map(without_credentials, unmet)),
        )

    def _toolchain(self, spec: Spec, pins: Sequence[str], by_origin: Callable[[Spec], Release]) -> Release:
        """A worker imports torch and Triton before any release, so one of these is its own dependency."""
        name = self.package.name
        if spec.kind is Origin.INDEX:
            version = str(self._version(spec))
            dependencies = overlay([], self.index, [f"{name}=={version}", *pins])
            root = next((folder for folder in dependencies if (folder / name).is_dir()), None)
            root = root or self._from_installed(spec).root
            release = Release(name, version, version, root, name, in_place=True)
        else:
            release = by_origin(spec)
            dependencies = (*(() if release.in_place else (release.root,)), *overlay([], self.index, pins))
        label = f"{release.label} with {without_credentials(', '.join(pins))}" if pins else release.label
        return dataclasses.replace(
            release, label=label, dependencies=dependencies, focus=tuple(self.package.focus)
        )

    def _version(self, spec: Spec) -> Version:
        exact = re.fullmatch(r"==([^=,*]+)", spec.wanted)
        return Version(exact[1]) if exact else self._newest(spec.wanted)

    def _from_declared(self, _: Spec) -> Release:
        name = self.package.name
        folder = self.package.folder
        assert folder
        # The built-in suites' package is part of this distribution, and so has its version.
        version = harness.__version__ if folder == HARNESS.parent else ""
        return Release(name, name, version, folder, self.package.module or name, in_place=True)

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
        if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", name, re.ASCII):
            raise UsageError(f"{name!r} cannot be a package on an index. Give its name with --package.")
        version = self._version(spec)

        def fill(site: Path) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                self.index.show("downloading")
                got = download(name, version, self.index, Path(scratch), excerpt.is_wanted(self.package))
                origin = {"version": str(version), "file": got.archive.name, "yanked": got.yanked}
                origin["fingerprint"] = trees.fingerprint(got.archive.parent, [got.archive])
                build.install_archive(got.archive, site, self.index, self.package)
            (site / ORIGIN).write_text(json.dumps(origin))

        release = self._cached(*self._key(version), None, fill)
        origin = json.loads((release.root / ORIGIN).read_text())
        # An index never changes a file, but a folder of wheels is often built again under the same names.
        for file in (folder / origin["file"] for folder in self.index.find_links):
            if file.is_file() and trees.fingerprint(file.parent, [file]) != origin["fingerprint"]:
                return self._from_archive(Spec(Origin.ARCHIVE, place=str(file.resolve())))
        if not origin["yanked"]:
            return release
        notice = f"{release.title} was yanked from the index: {origin['yanked']}"
        return dataclasses.replace(release, notices=(notice,))

    def _key(self, version: Version) -> tuple[str, str]:
        """The name and the identity of a cache entry. 1.10 and 1.10.0 are one release."""
        key = f"{canonicalize_name(self.package.name)}-{canonicalize_version(version)}-index"
        return key, key

    def _cached_versions(self) -> Iterator[Version]:
        for entry in cache.entries():
            with suppress(OSError, ValueError):  # Not from an index, or a draft.
                origin = json.loads((entry / ORIGIN).read_text())
                version = Version(origin["version"])
                if entry == self._place(*self._key(version)) and not origin["yanked"]:
                    yield version

    def _newest(self, wanted: str) -> Version:
        cached = self._cached_versions() if self.index.offline else ()
        known = sorted({*self.index.versions(self.package.name), *cached})
        matching = list(SpecifierSet(wanted).filter(known))
        if not matching:
            raise self.index.not_found(self.package.name, wanted, known)
        return max(matching)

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
        source = git.head_of(base) if build.is_project(base) else None
        return self._from_tree(
            label, trees.fingerprint(base, files), lambda tree: trees.copy_files(base, files, tree), source
        )

    def _from_git(self, spec: Spec) -> Release:
        if self.index.offline and re.match(r"(?!file:)[^/]*:", spec.place):
            raise UsageError(
                f"--offline rules out fetching {spec.place} with git. Name a clone's folder instead."
            )
        label = label_of(spec)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) if spec.place else Path.cwd()
            commit = (
                git.fetch(spec.place, spec.wanted, folder)
                if spec.place
                else git.commit_of(folder, spec.wanted)
            )
            source = git.Commit(folder, commit, git.git(folder, "rev-parse", "--show-prefix"))

            def write(tree: Path) -> None:
                git.export(folder, commit, tree)
                if spec.place and build.is_project(tree):
                    git.fetch_history(spec.place, spec.wanted, folder)

            return self._from_tree(label, commit + source.prefix, write, source)

    def _from_tree(
        self, label: str, identity: str, write: Callable[[Path], None], source: git.Commit | None
    ) -> Release:
        def fill(site: Path) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                tree = Path(scratch, source.prefix if source else "")
                tree.mkdir(parents=True, exist_ok=True)
                write(tree)
                if source and build.is_project(tree) and not excerpt.is_wanted(self.package):
                    git.lend_history(source, Path(scratch))
                title = f"{self.package.name} {label}"
                build.install_tree(tree, title, site, self.index, self.package, has_history=bool(source))

        return self._cached(canonicalize_name(self.package.name), f"tree {identity}", label, fill)

    def _cached(
        self,
        name: str,
        identity: str,
        label: str | None,
        fill: Callable[[Path], None],
    ) -> Release:
        root = lease.held(self._place(name, identity), fill)
        module = self.package.module or trees.module_of(root, self.package.name)
        if module is None:
            raise UsageError(
                f"Cannot tell which module is {self.package.name} in {label or name}, which holds: "
                f"{', '.join(trees.importable_names(root)) or 'no Python code'}. Name it with --package."
            )
        found = list(importlib.metadata.distributions(path=[str(root)]))
        wanted = canonicalize_name(self.package.name)
        own = [each for each in found if canonicalize_name(each.name or "") == wanted]
        release = _described(Release(self.package.name, "", "", root, module), next(iter(own or found), None))
        return dataclasses.replace(release, label=label or release.version or name)

    def _place(self, name: str, identity: str) -> Path:
        if excerpt.is_wanted(self.package):
            return cache.location("releases", f"{name}-source", identity, self.package.module)
        # Compiled code is tied to the Python and the torch that it was built with.
        machine = (sys.implementation.cache_tag, sysconfig.get_platform(), installed_version("torch"))
        return cache.location("releases", name, identity, machine, _LAYOUT)


def _described(release: Release, metadata: importlib.metadata.Distribution | None) -> Release:
    if metadata is None:
        return release
    return dataclasses.replace(
        release,
        version=metadata.version,
        requires=tuple(metadata.requires or ()),
        requires_python=(metadata.metadata.get_all("Requires-Python") or [""])[0],
    )
