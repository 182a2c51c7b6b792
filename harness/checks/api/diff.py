"""Which changes to a release's names break the code that calls it."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.checks.api.surface import Surface, Symbol
from harness.report.model import Cause, Finding, Kind, Status, finding_id


@dataclass(frozen=True)
class _Parameter:
    position: int | None
    by_name: bool
    default: str | None


def _text(node: ast.expr | None) -> str | None:
    return ast.unparse(node) if node else None


def _parameters(arguments: ast.arguments) -> dict[str, _Parameter]:
    ordered = [*arguments.posonlyargs, *arguments.args]
    defaults: list[ast.expr | None] = [
        *[None] * (len(ordered) - len(arguments.defaults)),
        *arguments.defaults,
    ]
    found = {
        argument.arg: _Parameter(position, position >= len(arguments.posonlyargs), _text(default))
        for position, (argument, default) in enumerate(zip(ordered, defaults, strict=True))
    }
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[argument.arg] = _Parameter(None, True, _text(default))
    return found


def _signature_changes(old: ast.arguments, new: ast.arguments) -> Iterator[tuple[bool, str]]:
    """Each difference, with whether it breaks a call that used to work."""
    before = _parameters(old)
    after = _parameters(new)
    at = {parameter.position: name for name, parameter in after.items()}
    for name, was in list(before.items()):
        if not was.by_name and name not in after and at.get(was.position, name) not in before:
            name = at[was.position]  # Nobody could have used its old name.
            before[name] = was
        now = after.get(name)
        if now is None:
            absorbed = (new.kwarg or not was.by_name) and (
                was.position is None or (new.vararg and was.position not in at)
            )
            yield not absorbed, f"`{name}` was removed"
            continue
        if was.position is not None and now.position != was.position:
            yield True, f"`{name}` " + ("is now keyword-only" if now.position is None else "moved")
        if was.by_name and not now.by_name:
            yield True, f"`{name}` is now positional-only"
        if was.default != now.default:
            if now.default is None:
                yield True, f"`{name}` is now required"
            else:
                yield (
                    False,
                    f"`{name}` now defaults to {now.default}"
                    + (f" (before: {was.default})" if was.default else ""),
                )
    for name, now in after.items():
        if name not in before:
            yield now.default is None, f"`{name}` is new" + (" and required" if now.default is None else "")
    for stars, had, has in (("*", old.vararg, new.vararg), ("**", old.kwarg, new.kwarg)):
        rest = (had or has) if bool(had) != bool(has) else None
        if rest:
            yield bool(had), f"`{stars}{rest.arg}` " + ("was removed" if had else "is new")


def is_promised(symbol: Symbol, surface: Surface) -> bool:
    """Outside what a package exports, a name that its own code uses is taken for an internal one."""
    if symbol.reach == "exported":  # Kernels that it launches itself only happen to be in its `__init__`.
        return symbol.kind != "kernel" or symbol.name not in surface.used
    return symbol.kind in ("function", "class") and symbol.name.split(".")[0] not in surface.used


def _unreadable(path: str, symbol: Symbol, surface: Surface) -> set[str]:
    """Of the modules that offered and that defined a name, those that can no longer be read."""
    defining = symbol.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return {defining, path.rsplit(".", 1 + symbol.name.count("."))[0]} & surface.unreadable


def diff_api(old: Surface, new: Surface) -> list[Finding]:
    # One change to one definition is one finding, under the path that users are likeliest to know.
    changes: dict[tuple[str, str, str, str], list[tuple[bool, bool, str]]] = defaultdict(list)

    def note(path: str, symbol: Symbol, aspect: str, words: str, breaks: bool) -> None:
        changes[symbol.file, symbol.name, aspect, words].append((breaks, symbol.reach == "exported", path))

    unread = set()
    for path, was in old.symbols.items():
        parent = path.rpartition(".")[0]
        now = new.symbols.get(path)
        if was.reach == "imported":
            continue
        if now is None and (lost := _unreadable(path, was, new)):
            unread |= lost if is_promised(was, old) else set()
        elif now is None:
            whole_class = parent in old.symbols and parent not in new.symbols and was.name.count(".")
            if not whole_class and not (parent in new.symbols and new.symbols[parent].kind == "value"):
                unsure = parent in new.dynamic
                words = (
                    "is no longer in the source, though its module may still supply it"
                    if unsure
                    else "was removed"
                )
                note(path, was, "removed", words, is_promised(was, old) and not unsure)
        elif (
            was.arguments
            and now.arguments
            and (found := list(_signature_changes(was.arguments, now.arguments)))
        ):
            words = "changed: " + ", ".join(words for _, words in found)
            note(path, now, "signature", words, is_promised(was, old) and any(breaks for breaks, _ in found))
    for path, now in new.symbols.items():
        parent = path.rpartition(".")[0]
        whole_class = parent in new.symbols and parent not in old.symbols and now.name.count(".")
        if path not in old.symbols and now.reach != "imported" and is_promised(now, new) and not whole_class:
            note(path, now, "added", "was added", False)

    why = "its source no longer parses, or is past the limits of size and nesting"
    findings = [
        Finding(
            finding_id(Kind.API, module, "unreadable"),
            Kind.API,
            module,
            "unreadable",
            "public names",
            Status.NOT_CHECKED,
            why,
        )
        for module in sorted(unread)
    ]
    for (file, name, aspect, words), paths in changes.items():
        breaks, exported, path = min(
            paths, key=lambda item: (not item[0], not item[1], len(item[2]), item[2])
        )
        internal = "" if breaks or exported or aspect == "added" else " (not exported)"
        findings.append(
            Finding(
                finding_id(Kind.API, path, aspect),
                Kind.API,
                path,
                aspect,
                "",
                Status.REGRESSED if breaks else Status.CHANGED,
                f"{words}{internal}",
                [Cause(file, name, proven=True)],
            )
        )
    return findings


def uncovered(surface: Surface, ran: set[str]) -> list[str]:
    """The public functions that no op ran, each under its shortest path."""
    paths: dict[str, str] = {}
    public = {path: symbol for path, symbol in surface.symbols.items() if symbol.reach != "imported"}
    for path, symbol in sorted(public.items(), key=lambda item: (len(item[0]), item[0])):
        if symbol.kind == "function" and is_promised(symbol, surface):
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
