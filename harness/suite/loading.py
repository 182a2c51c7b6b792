"""Finds suites and imports them."""

import copy
import dataclasses
import fnmatch
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from packaging.utils import canonicalize_name

from harness.common.errors import UsageError, suggestion
from harness.suite.binding import Binding, Shim
from harness.suite.op import Op

T = TypeVar("T")
HARNESS = Path(__file__).resolve().parents[1]
ENTRY_POINTS = "kernel_harness.suites"
BUILT_IN = HARNESS.parent / "suites"


@dataclass(frozen=True)
class Package:
    """All that the suites say about one package."""

    name: str
    bindings: tuple[Binding, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """As `Suites.aliases`."""

    @property
    def folder(self) -> Path | None:
        return next((binding.folder for binding in self.bindings if binding.folder), None)

    @property
    def on_host(self) -> bool:
        return any(binding.on_host for binding in self.bindings)

    @property
    def module(self) -> str | None:
        return next((binding.module for binding in self.bindings if binding.module), None)

    @property
    def build_requires(self) -> list[str]:
        return [need for binding in self.bindings for need in binding.build_requires]

    @property
    def build_includes(self) -> list[str]:
        return [folder for binding in self.bindings for folder in binding.build_includes]

    @property
    def focus(self) -> list[str]:
        return [module for binding in self.bindings for module in binding.focus]

    @property
    def imports(self) -> list[str]:
        return [module for binding in self.bindings for module in binding.imports]

    @functools.cached_property
    def _bound(self) -> dict[str, tuple[Binding, Callable[..., Any]]]:
        """By op. A later binding replaces an earlier one."""
        bound = {}
        for binding in self.bindings:
            for name, call in binding.calls.items():
                bound[self.aliases.get(name, name)] = (binding, call)
        return bound

    @functools.cached_property
    def calls(self) -> dict[str, Callable[..., Any]]:
        return {op: call for op, (_, call) in self._bound.items()}

    @property
    def shims(self) -> list[Shim]:
        return [shim for binding in self.bindings for shim in binding.shims]

    def forms(self, op: str, device: str = "cpu") -> dict[str, Callable[[], AbstractContextManager[Any]]]:
        if op not in self._bound:
            return {}
        binding, _ = self._bound[op]
        if device == "cpu":
            return binding.forms
        return {name: form for name, form in binding.forms.items() if name in binding.gpu_forms}


@dataclass(frozen=True)
class Suites:
    """All ops and bindings. A built-in op whose name a user's op has taken is known as `family.name`."""

    paths: tuple[Path, ...]
    ops: dict[str, Op]
    bindings: tuple[Binding, ...]
    aliases: dict[str, str] = field(default_factory=dict)
    """The name in `ops` of each built-in op, by `family.name`."""
    recorded: frozenset[str] = frozenset()
    """The ops that come from a recording, and are named by a dotted path."""

    def package(self, name: str) -> Package:
        wanted = canonicalize_name(name)
        own = tuple(binding for binding in self.bindings if canonicalize_name(binding.package) == wanted)
        return Package(name, own, self.aliases)

    def default_package(self) -> str | None:
        return next((binding.package for binding in reversed(self.bindings) if binding.default), None)

    @property
    def declared_targets(self) -> list[str]:
        """The packages that come with a suite."""
        return list(dict.fromkeys(binding.package for binding in self.bindings if binding.folder))

    def labels(self, packages: Sequence[str]) -> dict[str, str]:
        """What a report calls each op that all of these packages are bound to.

        That is its bare name, unless the packages have another op of that name.
        """
        calls = [self.package(name).calls for name in packages]
        bound = [name for name in self.ops if all(name in each for each in calls)]
        labels = {name: name for name in bound}
        for name in bound:
            bare = name.partition(".")[2]
            if name in self.aliases and bare not in labels.values():
                labels[name] = bare
        return labels

    def select(self, packages: Sequence[str], patterns: Sequence[str], is_final: bool = True) -> list[Op]:
        """The ops that all of these packages are bound to and that match any pattern.

        Until the recorded ops are known, a pattern that matches none is no mistake.
        """
        labels = self.labels(packages)
        by_label = {label: name for name, label in labels.items()}
        by_family = {qualified: name for qualified, name in self.aliases.items() if name in labels}
        chosen: set[str] = set()
        for pattern in patterns:
            # A pattern without a dot is not tried on families: `n*` must not choose all of `norms`.
            names = by_family | by_label if "." in pattern else by_label
            matches = [names[name] for name in fnmatch.filter(names, pattern.lower())]
            matches += [name for name in self.recorded if _matches_path(name, pattern)]
            if not matches and is_final:
                raise UsageError(
                    f"No op of {packages[0]} matches {pattern!r}.{suggestion(pattern, names)}\n"
                    f"Known ops: {', '.join(sorted(by_label)) or 'none; add a suite with --suite'}"
                )
            chosen.update(matches)
        return [self.ops[name] for name in sorted(chosen if patterns else labels)]


def _matches_path(path: str, pattern: str) -> bool:
    """Whole, by its last part, or as a report shortens it."""
    return path.lower().endswith(f".{pattern.lower()}") or any(
        fnmatch.fnmatchcase(name.lower(), pattern.lower()) for name in (path, path.rpartition(".")[2])
    )


def load_suites(extra: Sequence[Path] = ()) -> Suites:
    """The built-in suites, installed ones, then these. A user's op takes its name from an earlier one.

    If the user's suites also bind that name, it is an op of their own, and the built-in one stays beside it.
    If they do not, it replaces the built-in one, and gets its bindings.
    """
    paths = tuple(dict.fromkeys(path.resolve() for path in (*_installed(), *extra)))
    built_in = list(_modules(BUILT_IN))
    modules = [module for path in paths for module in _modules(path)]
    own_ops = _declared(Op, modules)
    own_bindings = _declared(Binding, modules)
    taken = {op.name for op in own_ops} & {name for binding in own_bindings for name in binding.calls}
    ops, aliases, renamed = _built_in_ops(built_in, taken)
    for op in own_ops:
        name = aliases.get(op.name, op.name)
        ops[name] = dataclasses.replace(op, name=name)
    built_in_bindings = [_following(each, renamed) for each in dict.fromkeys(_declared(Binding, built_in))]
    bindings = (*built_in_bindings, *dict.fromkeys(own_bindings))
    for binding in bindings:
        for name, call in binding.calls.items():
            if name not in ops and name not in aliases:
                where = f"{call.__code__.co_filename}, line {call.__code__.co_firstlineno}"
                raise UsageError(f"{where}: no suite declares an op named {name!r}.{suggestion(name, ops)}")
    return Suites(paths, ops, bindings, aliases)


def _declared(kind: type[T], modules: Sequence[ModuleType]) -> list[T]:
    return [value for module in modules for value in vars(module).values() if isinstance(value, kind)]


def _built_in_ops(
    modules: Sequence[ModuleType], taken: set[str]
) -> tuple[dict[str, Op], dict[str, str], dict[str, str]]:
    """The ops, their names by `family.name`, and the new names of those whose own are taken."""
    ops = {}
    aliases = {}
    renamed = {}
    for module in modules:
        family = module.__name__.split(".")[1]
        for op in _declared(Op, [module]):
            qualified = f"{family}.{op.name.rpartition('.')[2]}"
            if op.name in taken:
                renamed[op.name] = qualified
            name = renamed.get(op.name, op.name)
            ops[name] = dataclasses.replace(op, name=name)
            aliases[qualified] = name
    return ops, aliases, renamed


def _following(binding: Binding, renamed: Mapping[str, str]) -> Binding:
    """A copy, since the module that declares it is imported only once."""
    result = copy.copy(binding)
    result.calls = {renamed.get(name, name): call for name, call in binding.calls.items()}
    return result


def _installed() -> Iterator[Path]:
    """Found without importing: a suite inside the package under test must not bring that package in."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        top, *inside = entry.module.split(".")
        spec = importlib.util.find_spec(top)
        if not spec:
            raise UsageError(
                f"The installed suite {entry.name} names a module {top} that is missing. Reinstall it."
            )
        path = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])), *inside)
        yield path if path.exists() else path.with_suffix(".py")


def _modules(path: Path) -> Iterator[ModuleType]:
    if not path.exists():
        raise UsageError(f"The suite {path} does not exist. Give a Python file or a folder of them.")
    folder = path if path.is_dir() else path.parent
    files = [path]
    if path.is_dir():
        files = [f for f in sorted(path.rglob("*.py")) if not f.name.startswith(("test_", "conftest"))]
    if not files or files[0].suffix != ".py":
        raise UsageError(
            f"The suite {path} holds no Python code that can be imported. "
            "Give a file whose name ends in .py, in lower case, or a folder of them."
        )
    # A private name, so that a project's own `suites` package and ours never shadow each other.
    alias = "_suite_" + hashlib.sha256(bytes(folder)).hexdigest()[:12]
    if alias not in sys.modules:
        spec = importlib.machinery.ModuleSpec(alias, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[alias] = importlib.util.module_from_spec(spec)
    for file in files:
        name = ".".join([alias, *file.relative_to(folder).with_suffix("").parts])
        before = sys.dont_write_bytecode
        sys.dont_write_bytecode = before or path != BUILT_IN  # A gate leaves the user's checkout as it was.
        try:
            module = importlib.import_module(name)
        except (Exception, SystemExit) as error:
            raise suite_mistake(error, [folder]) from error
        finally:
            sys.dont_write_bytecode = before
        yield module


def suite_mistake(error: BaseException, roots: Sequence[Path]) -> UsageError:
    """An error in suite code, named by the innermost line of a suite that it passed through."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
    inside = [f for f in frames if any(Path(f[0]).is_relative_to(root) for root in (BUILT_IN, *roots))]
    file, line = (inside or frames)[-1]
    return UsageError(f"A mistake in a suite, at {file}, line {line}: {type(error).__name__}: {error}")
