"""Which changes to a release's names break the code that calls it."""

import re
from collections import defaultdict
from collections.abc import Iterator

from harness.checks.api.signatures import signature_changes
from harness.checks.api.surface import Surface, Symbol
from harness.model.finding import Cause, Finding, finding_id
from harness.model.states import Kind, Status
from harness.report.formatting import counted
from harness.worker.names import SymbolKind

_CALLABLE = (SymbolKind.FUNCTION, SymbolKind.CLASS)
_OPAQUE = (SymbolKind.VALUE, SymbolKind.CONSTANT)


def is_promised(symbol: Symbol, surface: Surface) -> bool:
    """Outside what a package exports, a name that its own code uses is taken for an internal one."""
    if symbol.reach == "exported":  # Kernels that it launches itself only happen to be in its `__init__`.
        return symbol.kind is not SymbolKind.KERNEL or symbol.name not in surface.used
    return symbol.kind in _CALLABLE and symbol.name.split(".")[0] not in surface.used


def diff_api(old: Surface, new: Surface) -> list[Finding]:
    # One change to one definition is one finding, under the path that users are likeliest to know.
    changes: dict[tuple[str, str, str, str], list[tuple[bool, bool, str]]] = defaultdict(list)

    def note(path: str, symbol: Symbol, aspect: str, words: str, breaks: bool) -> None:
        file = symbol.file or old.files.get(symbol.module, "")
        changes[file, symbol.name, aspect, words].append((breaks, symbol.reach == "exported", path))

    unread: set[str] = set()
    for path, was in old.symbols.items():
        if was.reach == "imported":
            continue
        now = new.symbols.get(path)
        if now is None and _unreadable(was, new):
            if is_promised(was, old):
                unread |= _unreadable(was, new)
        elif now is not None or not _goes_with_its_class(path, was, old, new):
            for aspect, words, breaks in _changes(was, now, new):
                note(
                    path,
                    was if aspect == "removed" else now or was,
                    aspect,
                    words,
                    breaks and is_promised(was, old),
                )
    for path, now in new.symbols.items():
        is_news = path not in old.symbols and not _goes_with_its_class(path, now, new, old)
        if is_news and now.reach != "imported" and is_promised(now, new):
            note(path, now, "added", "was added", False)

    why = "its source no longer parses, or is past the limits of size and nesting"
    findings = []
    for module in sorted(unread):
        name = finding_id(Kind.API, module, "unreadable")
        findings.append(
            Finding(name, Kind.API, module, "unreadable", "public names", Status.NOT_CHECKED, why)
        )
    for (file, symbol, aspect, words), paths in changes.items():
        breaks, exported, path = min(
            paths, key=lambda item: (not item[0], not item[1], len(item[2]), item[2])
        )
        internal = "" if breaks or exported or aspect == "added" else " (not exported)"
        status = Status.REGRESSED if breaks else Status.CHANGED
        cause = [Cause(file, symbol, proven=True)]
        findings.append(
            Finding(
                finding_id(Kind.API, path, aspect),
                Kind.API,
                path,
                aspect,
                "",
                status,
                words + internal,
                cause,
            )
        )
    return findings


def _unreadable(symbol: Symbol, surface: Surface) -> set[str]:
    """Of the modules that offered and that defined a name, those that can no longer be read."""
    defining = symbol.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return {defining, symbol.module} & surface.unreadable


def _goes_with_its_class(path: str, symbol: Symbol, having: Surface, lacking: Surface) -> bool:
    """Whether the other side lacks its whole class, or has something there that cannot be looked into."""
    parent = path.rpartition(".")[0]
    if parent == symbol.module or parent not in having.symbols:
        return False
    return parent not in lacking.symbols or lacking.symbols[parent].kind in _OPAQUE


def _changes(was: Symbol, now: Symbol | None, new: Surface) -> Iterator[tuple[str, str, bool]]:
    """Each with its aspect, its words, and whether it breaks code that uses the name."""
    if now is None and was.module in new.dynamic:
        yield "removed", "is no longer in the source, though its module may still supply it", False
    elif now is None:
        yield "removed", "was removed", True
    elif now.failure and not was.failure:
        yield "removed", f"now raises when it is asked for: {now.failure}", True
    elif was.kind in _CALLABLE and now.kind in (SymbolKind.CONSTANT, SymbolKind.MODULE):
        yield "removed", "can no longer be called", True
    elif was.is_listed and not now.is_listed and now.reach != "exported":
        yield "removed", "is no longer in `__all__`, so `import *` leaves it out", True
    if now and was.parameters is not None and now.parameters is not None:
        found = list(signature_changes(was.parameters, now.parameters))
        if found:
            words = ", ".join(words for _, words in found)
            yield "signature", f"changed: {words}", any(breaks for breaks, _ in found)


def no_longer_import(old: Surface, broken: dict[str, str]) -> list[Finding]:
    """One for each error, since a module takes all that import it along."""
    promising = {
        each.module for each in old.symbols.values() if each.reach != "imported" and is_promised(each, old)
    }
    by_error = defaultdict(list)
    for module in sorted(broken, key=lambda module: (module not in promising, len(module))):
        by_error[broken[module]].append(module)
    findings = []
    for error, (module, *others) in by_error.items():
        more = f", and nor do {counted(len(others), 'other module')}" if others else ""
        status = Status.REGRESSED if module in promising else Status.CHANGED
        place = re.match(r"(.+?\.py):(\d+): ", error)
        cause = [Cause(place[1], "<module>", int(place[2]), proven=True)] if place else []
        name = finding_id(Kind.API, module, "does not import")
        findings.append(
            Finding(name, Kind.API, module, "import", "", status, f"no longer imports{more}: {error}", cause)
        )
    return findings


def uncovered(surface: Surface, ran: set[str]) -> list[str]:
    """The public functions that no op ran, each under its shortest path."""
    paths: dict[str, str] = {}
    public = {path: symbol for path, symbol in surface.symbols.items() if symbol.reach != "imported"}
    for path, symbol in sorted(public.items(), key=lambda item: (len(item[0]), item[0])):
        if symbol.kind is SymbolKind.FUNCTION and is_promised(symbol, surface):
            paths.setdefault(f"{symbol.file}::{symbol.name}", path)
    return sorted(path for place, path in paths.items() if place not in ran)


def changed_at_import(module: str, old: list[str], new: list[str]) -> list[Finding]:
    """From the global settings of torch's that importing each release changes."""
    if set(old) == set(new):
        return []
    added = [change for change in new if change not in old]
    said = (
        f"now sets {'; '.join(added)}"
        if added
        else f"no longer sets {'; '.join(c for c in old if c not in new)}"
    )
    status: Status = Status.REGRESSED if added else Status.CHANGED
    return [
        Finding(
            finding_id(Kind.API, module, "import"),
            Kind.API,
            module,
            "import",
            "",
            status,
            f"{said} when it is imported",
        )
    ]
