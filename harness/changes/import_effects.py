"""Whether a top-level statement may do more, when its module is imported, than bind its own names.

One that fills a registry or sets a flag of torch's can change code that never names it.
"""

import functools
import sys

from harness.changes.side_effects import STORING_METHODS, root_name
from harness.changes.source_index import SourceIndex
from harness.changes.statements import last_name
from harness.changes.top_level import TopLevelStatement

PLAIN_LIBRARIES = frozenset({"numpy", "torch", "triton", *sys.stdlib_module_names})
"""Importing these registers nothing, and they do not call a package that they were not handed."""
_PURE_CALLS = frozenset({
    "Config", "NewType", "Path", "TypeVar", "abs", "bool", "cdiv", "compile", "constexpr", "dict",
    "enumerate", "exp", "find_spec", "finfo", "float", "frozenset", "get", "getLogger", "getenv", "hasattr",
    "iinfo", "int", "is_available", "isinstance", "items", "jit", "keys", "len", "list", "log", "log2",
    "lower", "max", "min", "namedtuple", "next_power_of_2", "parse", "partial", "product", "range", "set",
    "sorted", "split", "sqrt", "str", "strip", "sum", "tensor", "tuple", "values", "zip",
})  # fmt: skip
"""Of Python, torch and Triton: those that commonly make a module's constants."""
_QUIET_CLASSES = {
    "ABC", "Enum", "Function", "Generic", "IntEnum", "NamedTuple", "Optimizer", "Protocol", "StrEnum",
    "Tensor", "TypedDict",
}  # fmt: skip
"""With Python's built-in classes and torch's layers, the bases that keep no list of their subclasses."""


class ImportEffects:
    def __init__(self, index: SourceIndex) -> None:
        self._index = index
        self._definitions = functools.cache(lambda name: list(index.defining(name)))

    def has_effect(self, statement: TopLevelStatement) -> bool:
        """For a statement that is new, gone or edited, or whose module is no longer imported."""
        is_assignment = not (statement.is_definition or statement.alias)
        unknown_calls = (name for name in statement.calls - _PURE_CALLS if not self._definitions(name))
        return (
            self.hands_on(statement)
            or bool(self.foreign_bases(statement))
            or (is_assignment and any(unknown_calls))
        )

    def hands_on(self, statement: TopLevelStatement) -> bool:
        """Whether it may put what it uses where no name leads, but for another library's base class."""
        return (
            statement.is_effect
            or any(self._may_store(name) for name in statement.calls | statement.decorators)
            or not all(map(self._definitions, statement.decorators))
            or any(each.hooks_subclasses for each in self._with_bases(statement))
            or not all(library for library, _ in self.foreign_bases(statement))
        )

    def foreign_bases(self, statement: TopLevelStatement) -> set[tuple[str, str]]:
        """The classes that it inherits from and that may keep a registry, each after its library if known."""
        found: set[tuple[str, str]] = set()
        for each in self._with_bases(statement):
            for base in each.bases:
                if last_name(base) not in _quiet_classes() and not self._definitions(last_name(base)):
                    imports = (
                        other for other in self._index.with_word(root_name(base)) if other.file == each.file
                    )
                    binding = (other for other in imports if root_name(base) in other.binds)
                    libraries = set(map(self._index.library_of, binding)) or {""}
                    found.update((library, last_name(base)) for library in libraries)
        return found

    def _with_bases(self, statement: TopLevelStatement) -> list[TopLevelStatement]:
        found = [statement]
        for each in found:
            bases = (base for named in each.bases for base in self._definitions(last_name(named)))
            found += [base for base in bases if base not in found]
        return found

    def _may_store(self, function: str) -> bool:
        names = [function]
        for name in names:
            for each in self._definitions(name):
                if each.stores:
                    return True
                names += (each.calls_in_body if each.is_definition else each.mentions).difference(names)
        return function in STORING_METHODS


@functools.cache
def _quiet_classes() -> frozenset[str]:
    import builtins

    import torch

    return frozenset({*_QUIET_CLASSES, *dir(builtins), *dir(torch.nn)})
