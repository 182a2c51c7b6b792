"""Finds submodules that importing their package no longer binds, which breaks `import pkg; pkg.sub.f()`.

Python binds a submodule to its parent whoever imports it, so most such attributes are accidents. The source
of each old `__init__` says which ones were meant, and fresh workers say which of those still work.
"""

import ast
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.changes.files import parse
from harness.checks.api.diff import is_promised
from harness.checks.api.observed import Observed, is_to_import
from harness.checks.api.surface import Surface
from harness.checks.attributes import missing_attributes
from harness.model.finding import Cause, Finding, finding_id
from harness.model.states import Kind, Status
from harness.recording.model import Use
from harness.targets.release import Release
from harness.worker.names import SymbolKind
from harness.worker.process import Worker

_IMPORTS_BY_NAME = ("import_module", "__import__", "__getattr__")


@dataclass(frozen=True)
class _Offer:
    """An attribute that importing a package may give."""

    path: str
    module: str
    """The module that the attribute is. It differs from `path` after `from .a import b`, or with `as`."""
    is_exported: bool
    """Whether `__init__` offers the module itself, and does not merely import it for its own use."""


def no_longer_bound(
    workers: Sequence[Worker], observed: Observed, known: Sequence[Finding], deadline: float
) -> tuple[list[Finding], int]:
    """The breaks that are not among the `known` ones, and how many attributes could not be tried."""
    uses = list(dict.fromkeys(_promised(workers, observed)))
    releases = [worker.release for worker in workers]
    asked = [Use(path, "", imports=(package,)) for package, path in uses]
    now = missing_attributes(workers[1], releases[1].module, asked, deadline)
    lost = [(use, missing) for use, missing in zip(asked, now, strict=True) if missing]
    before = missing_attributes(workers[0], releases[0].module, [use for use, _ in lost], deadline)

    broken = [finding.op for finding in known if finding.status is Status.REGRESSED]
    findings: dict[str, Finding] = {}
    for (use, path), was_missing in zip(lost, before, strict=True):
        is_deleted = path not in observed.new.files
        is_known = path in broken or (is_deleted and any(op.startswith(f"{path}.") for op in broken))
        if was_missing != "" or is_known or path in findings:
            continue
        package = use.imports[0]
        summary = f"is no longer there after `import {package}`"
        if not is_deleted:
            summary += f"; it now needs `import {path}`"
        cause = [Cause(observed.old.files[package], "<module>")]
        name = finding_id(Kind.API, path, "not imported")
        findings[path] = Finding(name, Kind.API, path, "removed", "", Status.REGRESSED, summary, cause)
    return list(findings.values()), [*now, *before].count(None)


def _promised(workers: Sequence[Worker], observed: Observed) -> Iterator[tuple[str, str]]:
    """Each package with each of its promised attributes that the change may have taken away."""
    old, new = observed.old, observed.new
    releases = [worker.release for worker in workers]
    old_files, new_files = map(_modules, releases)
    needed = _modules_with_names_of_their_own(old)
    for package in sorted(old.files.keys() & new.files.keys() - observed.broken.keys()):
        is_top = package == releases[0].module
        if old_files[package].name != "__init__.py" or not (is_top or is_to_import(package, workers[0])):
            continue
        source = old_files[package].read_bytes()
        is_dynamic = any(word.encode() in source for word in (*_IMPORTS_BY_NAME, "sys.modules", "lazy"))
        is_same = source == new_files[package].read_bytes() and not is_dynamic and b"*" not in source
        offers = list(_offers(package, package, old_files, {package}))
        if is_dynamic:
            children = (name for name in old.files if name.rpartition(".")[0] == package)
            offers += _dynamic_offers(
                package, old_files, [c for c in children if is_to_import(c, workers[0])]
            )
        for offer in offers:
            is_public = not any(part.startswith("_") or part == "tests" for part in offer.path.split(".")[1:])
            is_there = offer.module in new_files
            # The names of a module that is gone, or that does not import, are findings already.
            is_meant = offer.is_exported or (offer.module in needed and is_there)
            if is_public and is_meant and offer.module not in observed.broken and not (is_same and is_there):
                yield package, offer.path


def _modules(release: Release) -> dict[str, Path]:
    """Each module's file, or its folder for a package without an `__init__`."""
    found = {}
    for file, path in release.files().items():
        if file.endswith((".py", ".so")):
            name = file.partition(".")[0].removesuffix("/__init__").replace("/", ".")
            if file.endswith(".py") or name not in found:
                found[name] = path
            found.setdefault(name.rpartition(".")[0] or name, path.parent)
    return found


def _modules_with_names_of_their_own(surface: Surface) -> set[str]:
    """Those with a promised function or class that no package above them exports."""
    exporters: dict[tuple[str, str], set[str]] = {}
    for symbol in surface.symbols.values():
        if symbol.reach == "exported":
            exporters.setdefault((symbol.file, symbol.name), set()).add(symbol.module)
    return {
        symbol.module
        for symbol in surface.symbols.values()
        if symbol.reach != "imported"
        and symbol.kind in (SymbolKind.FUNCTION, SymbolKind.CLASS)
        and is_promised(symbol, surface)
        and not any(
            symbol.module.startswith(f"{each}.") for each in exporters.get((symbol.file, symbol.name), ())
        )
    }


def _offers(package: str, module: str, files: dict[str, Path], seen: set[str]) -> Iterator[_Offer]:
    """From the imports of `module`, which is the package's `__init__` or one that it takes `*` from."""
    tree = parse(files[module])
    if tree is None:
        return
    listed = _listed(tree)
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    home = module if files[module].name == "__init__.py" else module.rpartition(".")[0]

    def is_exported(name: str) -> bool:
        return name not in read if listed is None else name in listed

    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in (alias for alias in node.names if alias.name in files):
                if alias.asname:
                    yield _Offer(f"{package}.{alias.asname}", alias.name, is_exported(alias.asname))
                if alias.name.startswith(f"{package}."):
                    is_used = alias.asname or alias.name.partition(".")[0] in read
                    yield _Offer(alias.name, alias.name, not is_used and listed is None)
        elif isinstance(node, ast.ImportFrom) and node.level <= home.count(".") + bool(home):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
            taken = [origin]
            for alias in node.names:
                name = alias.asname or alias.name
                if alias.name == "*" and origin in files and origin not in seen:
                    seen.add(origin)
                    yield from _offers(package, origin, files, seen)
                elif f"{origin}.{alias.name}" in files:
                    taken.append(f"{origin}.{alias.name}")
                    is_meant = is_exported(name) and (module == package or listed is not None)
                    yield _Offer(f"{package}.{name}", taken[-1], is_meant)
            if module == package:
                yield from (_Offer(each, each, False) for each in taken if each.startswith(f"{package}."))
            elif origin == package:
                yield from (_Offer(each, each, False) for each in taken[1:])


def _dynamic_offers(package: str, files: dict[str, Path], children: list[str]) -> list[_Offer]:
    """An `__init__` that imports by name may offer any submodule, and means those that it lists."""
    tree = parse(files[package])
    lists = [n for n in ast.walk(tree) if isinstance(n, ast.List | ast.Tuple | ast.Set)] if tree else []
    texts = {item.value for each in lists for item in each.elts if isinstance(item, ast.Constant)}
    listed = _listed(tree) if tree else None
    names = listed or texts
    return [_Offer(child, child, child.rpartition(".")[2] in names) for child in children]


def _listed(tree: ast.Module) -> set[object] | None:
    """The literals in the assignments to `__all__`, if there are any."""
    assignments = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign)
        and any(isinstance(part, ast.Name) and part.id == "__all__" for part in ast.walk(node))
    ]
    texts: set[object] = {
        n.value for each in assignments for n in ast.walk(each) if isinstance(n, ast.Constant)
    }
    return texts if assignments else None
