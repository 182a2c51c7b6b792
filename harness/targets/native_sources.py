"""A release's C, C++ and CUDA sources. A wheel leaves them out, so they are noted before it is built."""

import ast
import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from harness.targets.extensions.recipe import SOURCES
from harness.targets.trees import NOT_PACKAGES, copy_files

LISTING = ".native-sources.json"
"""In the root of a release that was built here: the digest of each source, by its path in the project."""
_C_LIKE = {
    ".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp",
    ".tpp", ".metal", ".mm", ".cl", ".sycl",
}  # fmt: skip
_INCLUDE = re.compile(rb"""^\s*#\s*(?:include|embed)\s*["<]([^">\n]+)""", re.M)
_OTHERS = {".ptx", ".pyx", ".pxd", ".rs", ".cmake"}
_TOKEN = re.compile(
    rb"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|[-+&|<>=]+|\S|\n)""", re.S
)


def is_source(name: str) -> bool:
    path = PurePosixPath(name)
    return path.suffix.lower() in _C_LIKE | _OTHERS or path.name == "CMakeLists.txt"


def listing_of(tree: Path) -> dict[str, str]:
    """For a project that is about to be built. It includes the compiler's flags in setup.py."""
    found = _digests({path.relative_to(tree).as_posix(): path for path in tree.rglob("*") if path.is_file()})
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        nodes = ast.walk(ast.parse((tree / "setup.py").read_bytes()))
        texts = [
            each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)
        ]
        flags = [text for text in texts if re.match(r"--?[A-Za-z]", text)]
        if found and flags:
            found["setup.py"] = hashlib.sha256(repr(flags).encode()).hexdigest()
    return found


def save(listing: Mapping[str, str], site: Path) -> None:
    (site / LISTING).write_text(json.dumps(listing))


def has_cuda(tree: Path) -> bool:
    """An sdist may leave its kernels out, and still ask for nvcc as soon as its `setup.py` runs."""
    return any(tree.rglob("*.cu")) or b"CUDAExtension" in (tree / "setup.py").read_bytes()


def keep(tree: Path, site: Path) -> None:
    """Copies what a later build of the project's extensions may read, generated files included."""
    files = {path.relative_to(tree).as_posix(): path for path in tree.rglob("*") if path.is_file()}
    files = {
        name: path
        for name, path in files.items()
        if not name.startswith(("build/lib.", "build/bdist.", ".git/"))
    }
    linked = [name for name in files if name.endswith((".a", ".o"))]
    copy_files(tree, [files[name] for name in (*_with_included(files), *linked)], site / SOURCES)


def compiled_on_demand(root: Path, shipped: Mapping[str, Path]) -> dict[str, Path]:
    """The C++ that the harness would compile itself, from a recipe or for `cpp_extension.load`."""
    kept = {path.relative_to(root / SOURCES).as_posix(): path for path in sorted((root / SOURCES).rglob("*"))}
    if not kept and any(name.endswith(".cu") for name in shipped) and loads_extensions(shipped):
        kept = dict(shipped)
    return {name: path for name, path in kept.items() if path.suffix.lower() in _C_LIKE and path.is_file()}


def loads_extensions(shipped: Mapping[str, Path]) -> bool:
    return any(
        b"cpp_extension" in path.read_bytes() for name, path in shipped.items() if name.endswith(".py")
    )


def was_built_here(root: Path) -> bool:
    return (root / LISTING).is_file()


def of_release(root: Path, files: Mapping[str, Path]) -> dict[str, str]:
    """What it was built from, if that is known. Else what it ships."""
    return json.loads((root / LISTING).read_text()) if was_built_here(root) else _digests(files)


def _digests(files: Mapping[str, Path]) -> dict[str, str]:
    own = {
        name: path
        for name, path in files.items()
        if name.partition("/")[0] not in NOT_PACKAGES and not name.startswith(".")
    }
    return {name: _digest(own[name]) for name in _with_included(own)}


def included_names(source: bytes) -> set[str]:
    """Without their folders, and without the standard library's, such as `<vector>`."""
    found = (each.decode(errors="replace") for each in _INCLUDE.findall(source))
    return {PurePosixPath(each).name for each in found if "." in each}


def _with_included(files: Mapping[str, Path]) -> list[str]:
    """The sources, and any other file that one of them includes, such as a table."""
    sources = (path for name, path in files.items() if is_source(name))
    included = {each for path in sources for each in included_names(path.read_bytes())}
    return [name for name, path in files.items() if is_source(name) or path.name in included]


def _digest(path: Path) -> str:
    """Without comments, indentation and blank lines. Line breaks stay, since the preprocessor reads them."""
    content = path.read_bytes()
    if path.suffix.lower() in _C_LIKE:
        content = re.sub(rb"(?: ?\n)+", b"\n", b" ".join(filter(None, _TOKEN.findall(content)))).strip()
    return hashlib.sha256(content).hexdigest()
