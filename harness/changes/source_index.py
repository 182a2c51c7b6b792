"""Finds the top-level statements that define or use a name, and the modules that a module imports.

A file is parsed only once a word in it is asked for, so the cost follows the question and not the package.
"""

import ast
import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from harness.changes.top_level import Import, TopLevelStatement, statements_of

_WORD = re.compile(rb"[\w\x80-\xff]+")


class SourceFile:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path

    @functools.cached_property
    def content(self) -> bytes:
        return self.path.read_bytes()

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word.decode(errors="replace") for word in set(_WORD.findall(self.content)))

    @functools.cached_property
    def statements(self) -> list[TopLevelStatement]:
        """None for a file that does not parse, since nothing in it can run."""
        tree = parse_text(self.content)
        return list(statements_of(self.name, tree.body)) if tree else []


def parse_text(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, MemoryError):  # The last is the parser's "too complex".
        return None


class SourceIndex:
    def __init__(self, files: Iterable[SourceFile]) -> None:
        self.files = {each.name: each for each in files}
        self.tops = {top_of(name) for name in self.files}

    def with_word(self, word: str) -> Iterator[TopLevelStatement]:
        """Every statement of the files that hold it."""
        for file in self._files_by_word.get(word, ()):
            yield from file.statements

    def using(self, name: str) -> Iterator[TopLevelStatement]:
        return (each for each in self.with_word(name) if name in each.mentions)

    def defining(self, name: str) -> Iterator[TopLevelStatement]:
        """An import counts only if it renames."""
        binding = (each for each in self.with_word(name) if name in each.binds)
        return (
            each for each in binding if not each.alias or (each.alias.asname and not self.library_of(each))
        )

    def library_of(self, statement: TopLevelStatement) -> str:
        """For an import of another library, its name."""
        library = statement.imports[0].library if statement.alias and statement.imports else ""
        return "" if library in self.tops else library

    def files_of(self, statement: TopLevelStatement) -> list[str]:
        """The modules that its imports name, with the packages above them."""
        named = (file for each in statement.imports for file in module_files(statement.file, each))
        return [file for file in named if file in self.files]

    def loaded_with(self, files: Iterable[str], surely: bool = False) -> set[str]:
        """What importing these may import. With `surely`, only what it imports without any condition."""
        found: set[str] = set()
        pending = [file for file in files if file in self.files]
        while pending:
            file = pending.pop()
            if file not in found:
                found.add(file)
                for each in self.files[file].statements:
                    is_sure = each.alias and not (each.guards or each.is_tried)
                    pending += self.files_of(each) if is_sure or not (surely or each.is_definition) else ()
        return found

    @functools.cached_property
    def _files_by_word(self) -> dict[str, list[SourceFile]]:
        found = defaultdict(list)
        for file in self.files.values():
            for word in file.words:
                found[word].append(file)
        return found


def module_files(importer: str, imported: Import) -> Iterator[str]:
    """Every file that this import may run, whether or not it exists."""
    parts = importer.split("/")[: -imported.level] if imported.level else []
    if parts:
        yield "/".join([*parts, "__init__.py"])
    for part in filter(None, imported.path.split("/")):
        parts.append(part)
        yield from ("/".join(parts) + ending for ending in ("/__init__.py", ".py"))


def stem_of(file: str) -> str:
    """The last part of a module's name."""
    return file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]


def top_of(file: str) -> str:
    return file.split("/")[0].removesuffix(".py")


def tops_in_use(module: str, files: Mapping[str, Path]) -> set[str]:
    """The package and what it imports of its release. A folder also holds tests and examples."""
    sources = [SourceFile(name, path) for name, path in files.items() if name.endswith(".py")]
    present = {top_of(each.name) for each in sources}
    tops = {module.partition(".")[0]}
    while more := _imported([each for each in sources if top_of(each.name) in tops], present - tops):
        tops |= more
    return tops


def _imported(sources: Iterable[SourceFile], tops: Collection[str]) -> set[str]:
    likely = (each for each in sources if tops and not each.words.isdisjoint(tops))
    imports = (each for file in likely for statement in file.statements for each in statement.imports)
    return {each.library for each in imports if each.library in tops}
