"""The two releases' names as importing them shows. Source is read only for a module that does not import."""

import dataclasses
import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.checks.api.surface import Reach, Surface, Symbol
from harness.model.states import State
from harness.worker.messages import DescribeModule, ObservedModule
from harness.worker.names import ObservedName, Parameter, SymbolKind
from harness.worker.process import Worker, WorkerFailed

_WAIT = 60.0
"""For one module."""
_PROGRAMS = {"test", "testing", "examples", "benchmarks", "scripts", "setup", "conftest"}
"""Modules under these names are often programs, which an import would run."""
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Observed:
    old: Surface
    new: Surface
    broken: dict[str, str]
    """The modules that no longer import, and why."""
    late: int
    """How many modules there was no time to import."""


def observe(
    workers: Sequence[Worker], read: Sequence[Surface], deadline: float, progress: Callable[[str], None]
) -> Observed:
    """`read` holds what the source says. Both sides of a module are seen in the same way."""
    modules = sorted(name for name in read[0].files | read[1].files if is_to_import(name, workers[0]))
    seen: list[dict[str, ObservedModule]] = [{}, {}]
    broken = {}
    late = 0
    for number, module in enumerate(modules):
        if time.monotonic() > deadline:
            late = len(modules) - number
            break
        progress(f"api: {number} of {len(modules)} modules")
        old, new = _describe(workers, DescribeModule(module))
        if old and not old.failure and new and new.failure:
            workers[1].stop()  # What it imported earlier may be to blame.
            (new,) = _describe(workers[1:], DescribeModule(module))
        if old is None or new is None or old.failure:
            continue
        if new.failure:
            broken[module] = new.failure
        else:
            seen[0][module] = old
            seen[1][module] = _with_lost_names(workers[1], module, old, new)
    # A listed name that the old release does not have here needs something that is not installed.
    elsewhere = {path for path in read[0].listed if _is_absent(path, seen[0])}
    return Observed(_merged(read[0], seen[0], elsewhere), _merged(read[1], seen[1], elsewhere), broken, late)


def _is_absent(path: str, seen: dict[str, ObservedModule]) -> bool:
    module, _, name = path.rpartition(".")
    return module in seen and (name not in seen[module].names or bool(seen[module].names[name].failure))


def is_to_import(module: str, worker: Worker) -> bool:
    parts = module.split(".")[1:]
    if any(part in _PROGRAMS or part.startswith("test_") or not part.isidentifier() for part in parts):
        return False
    focus = worker.release.focus
    return not focus or any(f"{module}.".startswith(f"{each}.") for each in focus)


def _describe(workers: Sequence[Worker], request: DescribeModule) -> list[ObservedModule | None]:
    """None where the import did not end, which a loaded machine can cause."""
    for worker in workers:
        worker.send(request)
    replies: list[ObservedModule | None] = []
    for worker in workers:
        try:
            replies.append(worker.receive(ObservedModule, _WAIT))
        except WorkerFailed as failed:
            replies.append(
                None if failed.failure.state is State.HUNG else ObservedModule({}, failure=str(failed))
            )
    return replies


def _with_lost_names(worker: Worker, module: str, old: ObservedModule, new: ObservedModule) -> ObservedModule:
    """A name can work though nothing lists it: inherited from another library, or made on demand."""
    lost = [name for name in old.names if name not in new.names]
    (found,) = _describe([worker], DescribeModule(module, lost)) if lost else [None]
    return ObservedModule(new.names | found.names, new.listed) if found else new


def _merged(read: Surface, seen: dict[str, ObservedModule], elsewhere: set[str]) -> Surface:
    def is_from_source(path: str, symbol: Symbol) -> bool:
        top = path.removeprefix(f"{symbol.module}.").partition(".")[0]
        return symbol.module not in seen or f"{symbol.module}.{top}" in elsewhere

    symbols = {path: symbol for path, symbol in read.symbols.items() if is_from_source(path, symbol)}
    for module, found in seen.items():
        listed = set(found.listed or ())
        reaches: dict[str, Reach] = {}
        for name, each in found.names.items():
            top = name.partition(".")[0]
            path = f"{module}.{name}"
            if (each.kind is SymbolKind.MODULE and name not in listed) or (each.failure and path in symbols):
                continue
            if top == name:
                reaches[top] = _reach(read, module, name, each, found)
            symbol = _symbol(read, module, name, each, reaches.get(top, "imported"))
            if path not in symbols or symbol.reach == "exported":
                symbols[path] = dataclasses.replace(symbol, is_listed=name in listed)
    return dataclasses.replace(
        read, symbols=symbols, dynamic=read.dynamic - seen.keys(), unreadable=read.unreadable - seen.keys()
    )


def _reach(read: Surface, module: str, name: str, seen: ObservedName, whole: ObservedModule) -> Reach:
    if name in (whole.listed or ()):
        return "exported"
    in_source = read.symbols.get(f"{module}.{name}")
    # A plain value does not say where it is from, and another library may have wrapped a function.
    if in_source:
        is_own = bool(in_source.file) or bool(seen.is_own)
    elif seen.is_own is None:
        is_own = module not in read.takes_all_of_another
    else:
        is_own = seen.is_own
    if not is_own and not seen.is_lazy:
        return "imported"
    if seen.is_lazy or (whole.listed is None and read.is_package(module)):
        return "exported"
    home = in_source.file if in_source else read.files.get(seen.module, read.files.get(module))
    return "defined" if home == read.files.get(module) else "imported"


def _symbol(read: Surface, module: str, name: str, seen: ObservedName, reach: Reach) -> Symbol:
    in_source = read.symbols.get(f"{module}.{name}")
    file = read.files.get(module, "")
    defined_as = name
    if in_source and in_source.file:
        file = in_source.file
        defined_as = in_source.name
    elif seen.is_own and "<" not in seen.qualified:
        file = f"{seen.module.replace('.', '/')}.py"
        file = read.files.get(seen.module, file)
        defined_as = seen.qualified
    parameters: Sequence[Parameter] | None = seen.parameters
    if in_source and in_source.parameters is not None and _says_nothing(parameters):
        parameters = in_source.parameters  # A decorator has hidden them.
    return Symbol(seen.kind, module, file, defined_as, reach, parameters, failure=seen.failure)


def _says_nothing(parameters: Sequence[Parameter] | None) -> bool:
    return parameters is None or (bool(parameters) and all(each.kind in _ANY_NUMBER for each in parameters))
