"""Finds suites and imports them."""

import fnmatch
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.utils import canonicalize_name

from harness.errors import UsageError, suggestion
from harness.suite.binding import Binding, Shim
from harness.suite.op import Op

HARNESS = Path(__file__).resolve().parents[1]
ENTRY_POINTS = "kernel_harness.suites"
BUILT_IN = HARNESS.parent / "suites"


@dataclass(frozen=True)
class Package:
    """All that the suites say about one package."""

    name: str
    bindings: tuple[Binding, ...]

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
    def calls(self) -> dict[str, Callable[..., Any]]:
        return {op: call for binding in self.bindings for op, call in binding.calls.items()}

    @property
    def shims(self) -> list[Shim]:
        return [shim for binding in self.bindings for shim in binding.shims]

    def forms(self, op: str, device: str = "cpu") -> dict[str, Callable[[], AbstractContextManager[Any]]]:
        binding = next((each for each in reversed(self.bindings) if op in each.calls), Binding(self.name))
        return {
            name: form for name, form in binding.forms.items() if device == "cpu" or name in binding.gpu_forms
        }


@dataclass(frozen=True)
class Suites:
    paths: tuple[Path, ...]
    ops: dict[str, Op]
    bindings: tuple[Binding, ...]

    def package(self, name: str) -> Package:
        wanted = canonicalize_name(name)
        return Package(name, tuple(b for b in self.bindings if canonicalize_name(b.package) == wanted))

    def default_package(self) -> str | None:
        return next((binding.package for binding in reversed(self.bindings) if binding.default), None)

    def select(self, packages: Sequence[str], patterns: Sequence[str]) -> list[Op]:
        """The ops that all of these packages are bound to and that match any pattern."""
        calls = [self.package(name).calls for name in packages]
        bound = [name for name in self.ops if all(name in each for each in calls)]
        chosen: set[str] = set()
        for pattern in patterns:
            matches = fnmatch.filter(bound, pattern.lower())
            if not matches:
                raise UsageError(
                    f"No op of {packages[0]} matches {pattern!r}.{suggestion(pattern, bound)}\n"
                    f"Known ops: {', '.join(sorted(bound)) or 'none; add a suite with --suite'}"
                )
            chosen.update(matches)
        return [self.ops[name] for name in sorted(chosen or bound)]


def load_suites(extra: Sequence[Path] = ()) -> Suites:
    """The built-in suites, installed ones, then these. A later op replaces an earlier one of its name."""
    paths = tuple(dict.fromkeys(path.resolve() for path in (*_installed(), *extra)))
    ops: dict[str, Op] = {}
    bindings: dict[Binding, None] = {}
    for path in (BUILT_IN, *paths):
        for module in _modules(path):
            for value in vars(module).values():
                if isinstance(value, Op):
                    ops[value.name] = value
                elif isinstance(value, Binding):
                    bindings[value] = None
    for binding in bindings:
        for name, call in binding.calls.items():
            if name not in ops:
                where = f"{call.__code__.co_filename}, line {call.__code__.co_firstlineno}"
                raise UsageError(f"{where}: no suite declares an op named {name!r}.{suggestion(name, ops)}")
    return Suites(paths, ops, tuple(bindings))


def _installed() -> Iterator[Path]:
    """Found without importing: a suite inside the package under test must not bring that package in."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        top, *inside = entry.module.split(".")
        if not (spec := importlib.util.find_spec(top)):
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
        raise UsageError(f"The suite {path} holds no Python code. Give a .py file or a folder of them.")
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
