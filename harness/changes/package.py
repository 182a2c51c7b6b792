"""A release's Python source, parsed on demand, and what each name in it refers to."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.changes.files import MODULE_LEVEL, Definition, is_test, parse
from harness.changes.source_index import top_of, tops_in_use
from harness.changes.statements import Statement, flatten
from harness.targets.release import Release

RECEIVERS = ("self", "cls", "super()", "type(self)", "self.__class__")
_WORD = re.compile(rb"[\w\x80-\xff]+")


class Referent(NamedTuple):
    """What a name refers to, once imports have been followed."""

    file: str
    """Where it is defined. Empty for something outside the package, or that cannot be found."""
    name: str
    """Its name in that file, or nothing for the module itself. Without a file, its dotted path."""


class ModuleSource:
    def __init__(self, file: str, tree: ast.Module) -> None:
        self.file = file
        self.tree = tree
        self.statements = flatten(file, tree)
        self.locals_of = functools.cache(self._locals_of)

    def _locals_of(self, function: str) -> dict[str, Statement]:
        """A function's own variables, each with a statement that binds it."""
        header, *body = self.by_symbol[function]
        nodes = list(ast.walk(header.node))
        found = {each.arg: header for each in nodes if isinstance(each, ast.arg)}
        found |= {name: statement for statement in body for name in bound_names(statement)}
        declared = {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
        return {name: statement for name, statement in found.items() if name not in declared}

    @functools.cached_property
    def by_symbol(self) -> dict[str, list[Statement]]:
        found = defaultdict(list)
        for statement in self.statements:
            found[statement.symbol].append(statement)
        return dict(found)

    @functools.cached_property
    def methods(self) -> dict[str, list[Statement]]:
        """The headers of each class's functions."""
        found = defaultdict(list)
        for statement in self.statements:
            if statement.node is statement.function:
                found[scope_of(statement)].append(statement)
        return dict(found)

    @functools.cached_property
    def bindings(self) -> dict[str, list[Statement]]:
        """The statements that bind each global name. Those of `import *` are under the star."""
        found = defaultdict(list)
        for statement in self.statements:
            if scope_of(statement) == MODULE_LEVEL:
                for name in bound_names(statement):
                    found[name].append(statement)
        return dict(found)

    @functools.cached_property
    def mentions(self) -> dict[str, list[tuple[Statement, ast.AST]]]:
        """Where each word stands as a name, as an attribute, in an import, or as the text of a `getattr`."""
        found: dict[str, list[tuple[Statement, ast.AST]]] = defaultdict(list)
        for statement in self.statements:
            for node in [statement.alias] if statement.alias else statement.nodes:
                match node:
                    case ast.Name(id=word) | ast.Attribute(attr=word) | ast.alias(name=word):
                        found[word].append((statement, node))
                    case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(word)), *_]):
                        found[word].append((statement, node))
        return dict(found)


def scope_of(statement: Statement) -> str:
    """The symbol in whose namespace it binds its names."""
    return statement.parent.symbol if statement.parent else MODULE_LEVEL


def bound_names(statement: Statement) -> list[str]:
    if statement.alias:
        return [statement.alias.asname or statement.alias.name.partition(".")[0]]
    if isinstance(statement.node, Definition):
        return [statement.node.name]
    in_comprehensions = {
        id(each)
        for node in statement.nodes
        if isinstance(node, ast.comprehension)
        for each in ast.walk(node.target)
    }
    stored = (
        each for each in statement.nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    )
    return [each.id for each in stored if id(each) not in in_comprehensions]


class PackageSource:
    def __init__(self, release: Release) -> None:
        files = release.files()
        self.tops = tops_in_use(release.module, files)
        self.paths: dict[str, Path] = {
            name: path
            for name, path in files.items()
            if name.endswith(".py")
            and top_of(name) in self.tops
            and release.matters(name)
            and not is_test(name)
        }
        self._modules: dict[str, ModuleSource | None] = {}
        self._subclasses: dict[str, dict[Referent, list[Referent]]] = {}

    def module(self, file: str) -> ModuleSource | None:
        """None if the package has no such file, or it cannot be parsed."""
        if file not in self._modules:
            tree = parse(self.paths[file]) if file in self.paths else None
            self._modules[file] = ModuleSource(file, tree) if tree else None
        return self._modules[file]

    def mentions(self, word: str) -> Iterator[tuple[Statement, ast.AST]]:
        """In the whole package. Only the files that hold the word are parsed."""
        for file in self._files_by_word.get(word.encode(), ()):
            module = self.module(file)
            yield from module.mentions.get(word, ()) if module else ()

    @functools.cached_property
    def _files_by_word(self) -> dict[bytes, list[str]]:
        found = defaultdict(list)
        for file, path in self.paths.items():
            for word in set(_WORD.findall(path.read_bytes())):
                found[word].append(file)
        return found

    def resolve(
        self, file: str, name: str, seen: frozenset[tuple[str, str]] = frozenset()
    ) -> Referent | None:
        """What a global name of this file refers to. None if nothing there binds it."""
        module = self.module(file)
        if module is None or (file, name) in seen:
            return None
        seen |= {(file, name)}
        if name in module.bindings:
            bindings = module.bindings[name]
            is_defined = any(each.alias is None for each in bindings)
            return Referent(file, name) if is_defined else self.imported_by(bindings[0], seen)
        for star in reversed(module.bindings.get("*", [])):
            found = self.resolve(self.imported_by(star).file, name, seen)
            if found:
                return found
        return None

    def imported_by(self, statement: Statement, seen: frozenset[tuple[str, str]] = frozenset()) -> Referent:
        """What an import binds. For `import *`, the module that it takes from."""
        node = statement.node
        alias = statement.alias
        assert alias
        if not isinstance(node, ast.ImportFrom):
            return self.module_named(alias.name if alias.asname else alias.name.partition(".")[0])
        above = statement.file.split("/")[: -node.level] if node.level else []
        origin = self.module_named(".".join(filter(None, [*above, node.module])))
        return origin if alias.name == "*" else self.attribute(origin, alias.name, seen)

    def attribute(
        self, owner: Referent, name: str, seen: frozenset[tuple[str, str]] = frozenset()
    ) -> Referent:
        if not owner.file:
            return self.module_named(f"{owner.name}.{name}")
        if owner.name:
            return Referent(owner.file, f"{owner.name}.{name}")
        dotted = owner.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        return self.resolve(owner.file, name, seen) or self.module_named(f"{dotted}.{name}")

    def evaluate(self, statement: Statement, expression: ast.AST) -> Referent | None:
        """What a name or a dotted name in this statement refers to. None for a local variable."""
        if isinstance(expression, ast.Attribute):
            owner = self.evaluate(statement, expression.value)
            return self.attribute(owner, expression.attr) if owner else None
        if not isinstance(expression, ast.Name):
            return None
        binding = self._locals(statement).get(expression.id)
        if binding is None:
            return self.resolve(statement.file, expression.id)
        return self.imported_by(binding) if binding.alias else None

    def is_local(self, statement: Statement, name: str) -> bool:
        return name in self._locals(statement)

    def _locals(self, statement: Statement) -> dict[str, Statement]:
        module = self.module(statement.file)
        if module is None or statement.function is None or statement.node is statement.function:
            return {}
        return module.locals_of(statement.symbol)

    def ancestors(self, file: str, owner: str) -> list[Referent]:
        """A class, and then every base of it that has a plain name, as far as the package defines them."""
        found = [Referent(file, owner)]
        for each in found:
            module = self.module(each.file)
            for header in module.by_symbol.get(each.name, [])[:1] if module else ():
                for base in getattr(header.node, "bases", ()):
                    referent = self.evaluate(header, base.value if isinstance(base, ast.Subscript) else base)
                    if referent and referent not in found:
                        found.append(referent)
        return found

    def relatives(self, owner: Referent) -> set[Referent]:
        """Every class whose methods can run on an instance of this one, or of a subclass of it."""
        descendants = [owner]
        seen = {owner}
        for each in descendants:
            found = set(self._subclasses_of(each)) - seen
            seen |= found
            descendants += found
        return {ancestor for each in descendants for ancestor in self.ancestors(*each)}

    def _subclasses_of(self, owner: Referent) -> list[Referent]:
        word = owner.name.rpartition(".")[2]
        if word not in self._subclasses:
            # A base that is imported under another name is spelled that way.
            renamed = {getattr(node, "asname", None) for _, node in self.mentions(word)}
            found = self._subclasses[word] = defaultdict(list)
            for statement, node in (
                each for name in {word, *renamed} if name for each in self.mentions(name)
            ):
                base = self.evaluate(statement, node) if isinstance(statement.node, ast.ClassDef) else None
                if base and not statement.function:
                    found[base].append(Referent(statement.file, statement.symbol))
        return self._subclasses[word].get(owner, [])

    def module_named(self, dotted: str) -> Referent:
        stem = dotted.replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if file in self.paths:
                return Referent(file, "")
        return Referent("", dotted)
