"""Takes over the ways in which an extension is loaded: an import, `ctypes`, and `cpp_extension.load`."""

import contextlib
import ctypes
import hashlib
import importlib.machinery
import inspect
import mmap
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch

from harness.device import children
from harness.targets import cache
from harness.targets.extensions import recipe, toolkit
from harness.targets.extensions.recipe import Recipe
from harness.worker.extensions import operators, stand_ins
from harness.worker.extensions.extension import Extension
from harness.worker.extensions.settings import Settings

_EMBEDDED_KERNELS = b".nv_fatbin\0"
"""The name of the section that nvcc puts them in."""


def install(settings: Settings, root: Path | None, in_children: bool = False) -> None:
    """`root` is the release's folder, if there is a release."""
    found = toolkit.at(settings.nvcc) if settings.nvcc else None
    if (
        found and settings.is_emulated
    ):  # Packages check that it is the one that their extension was built with.
        torch.version.cuda = "{}.{}".format(*found.version)
    hooks = _Hooks(settings, root)
    hooks.take_imports()
    hooks.take_libraries()
    operators.install()
    if "torch.utils.cpp_extension" in sys.modules:
        hooks.take_builds()
    else:
        children.after_import("torch.utils.cpp_extension", hooks.take_builds)
    if in_children:
        children.call_with_torch(
            f"{__name__}:_install_in_child", msgspec.to_builtins(settings), root and str(root)
        )


def _install_in_child(settings: dict[str, Any], root: str | None) -> None:
    install(msgspec.convert(settings, Settings), Path(root) if root else None)


class _Hooks:
    def __init__(self, settings: Settings, root: Path | None) -> None:
        self._settings = settings
        self._root = root
        self._extensions: dict[object, Extension] = {}

    def _at(self, file: str, name: str) -> Extension | None:
        """None for a file that can be loaded as it is."""
        path = Path(os.path.realpath(file))
        if not (
            self._root and path.is_relative_to(self._root / self._settings.own_folder) and path.is_file()
        ):
            return None
        if path not in self._extensions:
            found = recipe.read(path)
            if not found and not (self._settings.is_emulated and _needs_a_card(path)):
                return None
            made = Extension(
                found.name if found else name, found, recipe.folder_of(path), self._settings, file
            )
            self._extensions[path] = made
            operators.expect(made)
        return self._extensions[path]

    def take_imports(self) -> None:
        loader: Any = importlib.machinery.ExtensionFileLoader
        stock = loader.create_module

        def create_module(own: Any, spec: importlib.machinery.ModuleSpec) -> ModuleType:
            extension = self._at(spec.origin or "", spec.name)
            return stand_ins.module_for(extension) if extension else stock(own, spec)

        loader.create_module = create_module

    def take_libraries(self) -> None:
        stock = ctypes.CDLL.__init__

        def open_library(library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
            extension = self._at(os.fsdecode(name), os.path.basename(name)) if name else None
            if extension is None:
                stock(library, name, *args, **kwargs)
                return
            library.__class__ = stand_ins.LazyLibrary
            vars(library).update(_name=name, _extension=extension)

        ctypes.CDLL.__init__ = open_library  # type: ignore[method-assign, assignment]

    def take_builds(self) -> None:
        """`load` and `load_inline` both come to one private function, once the sources are in files."""
        cpp_extension: Any = sys.modules["torch.utils.cpp_extension"]
        found = toolkit.at(self._settings.nvcc) or toolkit.on_this_machine()
        cpp_extension.CUDA_HOME = cpp_extension.CUDA_HOME or (found and str(found.home))
        stock = cpp_extension._jit_compile
        signature = inspect.signature(stock)
        usual_folder = cpp_extension._get_build_directory
        # `load_inline` writes its sources to a folder that is named for the extension, in both releases.
        cpp_extension._get_build_directory = lambda name, *args, **kwargs: usual_folder(
            f"{name}-{hashlib.sha256(bytes(self._root or Path.cwd())).hexdigest()[:12]}", *args, **kwargs
        )

        def compile_later(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            sources = [os.path.abspath(each) for each in given["sources"]]
            if given["is_standalone"] or not (
                given["with_cuda"] or any(each.endswith(".cu") for each in sources)
            ):
                return stock(*args, **kwargs)
            extension = self._from_sources(given, sources)
            return stand_ins.module_for(extension) if given["is_python_module"] else extension.file

        cpp_extension._jit_compile = compile_later

    def _from_sources(self, given: dict[str, Any], sources: Sequence[str]) -> Extension:
        folder = Path(os.path.commonpath([os.path.dirname(each) for each in sources]))
        if self._root and folder.is_relative_to(self._root):
            folder = self._root
        names = tuple(os.path.relpath(each, folder) for each in sources)
        if folder == Path(given["build_directory"]).absolute():
            folder = _kept(folder, names)

        def flags(option: str) -> tuple[str, ...]:
            return tuple(str(each).strip().replace(f"{folder}/", "") for each in given[option] or ())

        includes = (Path(each).absolute() for each in given["extra_include_paths"] or ())
        own = (f"-DTORCH_EXTENSION_NAME={given['name']}", "-DTORCH_API_INCLUDE_EXTENSION_H")
        made = Recipe(
            given["name"],
            names,
            tuple(
                os.path.relpath(each, folder) if each.is_relative_to(folder) else str(each)
                for each in includes
            ),
            (*own, *flags("extra_cflags")),
            (*own, *flags("extra_cuda_cflags")),
            flags("extra_ldflags"),
        )
        if (made, folder) not in self._extensions:
            self._extensions[made, folder] = Extension(made.name, made, folder, self._settings, sources[0])
            operators.expect(self._extensions[made, folder])
        return self._extensions[made, folder]


def _kept(folder: Path, names: Sequence[str]) -> Path:
    """A copy of generated sources, which the next `load_inline` of that name would overwrite."""
    place = cache.location("extensions", "inline", [(name, (folder / name).read_bytes()) for name in names])

    def fill(draft: Path) -> None:
        for name in names:
            shutil.copy(folder / name, draft)

    return cache.entry(place, fill)


def _needs_a_card(path: Path) -> bool:
    with (
        contextlib.suppress(ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        return content.rfind(_EMBEDDED_KERNELS) >= 0
    return False
