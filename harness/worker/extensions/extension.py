"""One extension, from before it is built until it is loaded."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import threading
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

from harness.common.errors import HarnessError
from harness.device.faults import CannotExecute
from harness.device.ptx.cuda import calls
from harness.targets.extensions import building, toolkit
from harness.targets.extensions.commands import Machine
from harness.targets.extensions.recipe import Recipe
from harness.targets.index import Index
from harness.worker.extensions.activity import ACTIVITY
from harness.worker.extensions.settings import Settings

_open_library = ctypes.CDLL.__init__


@dataclass(eq=False)
class Extension:
    name: str
    recipe: Recipe | None
    """None for a binary that was built elsewhere, which the emulator cannot run."""
    folder: Path
    settings: Settings
    file: str = ""
    """Where the release has it."""

    def __post_init__(self) -> None:
        self._lock = threading.RLock()
        self._library: ctypes.CDLL | None = None
        self._module: ModuleType | None = None
        self._failure = ""
        self._shown = ""
        self.after_loading: list[functools.partial[object]] = []

    @functools.cached_property
    def text(self) -> str:
        """Its sources, or the names in its binary. They tell what it offers, without a build."""
        if self.recipe is None:
            return " ".join(each.decode() for each in re.findall(rb"[ -~]{4,}", Path(self.file).read_bytes()))
        paths = (self.folder / name for name in self.recipe.sources)
        return "\n".join(path.read_text(errors="replace") for path in paths if path.is_file())

    @functools.cached_property
    def quoted(self) -> str:
        """The strings among that."""
        return "".join(re.findall(r'"[^"\n]*"', self.text)) if self.recipe else self.text.replace(" ", '" "')

    @property
    def is_loaded(self) -> bool:
        return self._library is not None

    def try_loading(self) -> bool:
        with self._lock:
            if not (self._library or self._failure):
                try:
                    self._load()
                except building.NotBuilt as error:
                    self._failure = str(error)
        return self.is_loaded

    def refuse(self) -> NoReturn:
        error = CannotExecute(f"{self.name} was not built here: {self._failure}")
        if self.settings.is_emulated:
            calls.device().monitor.cannot_execute(error)
        raise error

    def library(self) -> ctypes.CDLL:
        if not self.try_loading():
            self.refuse()
        assert self._library
        return self._library

    def module(self) -> ModuleType:
        if self._module is None:
            file = self.library()._name
            loader = importlib.machinery.ExtensionFileLoader(self.name, file)
            with self._lock:
                if self._module is None:
                    public = sys.modules.pop(self.name, None)
                    try:
                        module = importlib.util.module_from_spec(ModuleSpec(self.name, loader, origin=file))
                        loader.exec_module(module)
                    finally:  # Python lists some kinds of extension there by itself.
                        sys.modules.pop(self.name, None)
                        sys.modules.update({self.name: public} if public else {})
                    self._module = module
        return self._module

    def _load(self) -> None:
        if self.recipe is None:
            raise building.NotBuilt(
                "it came as a binary, which the CPU device cannot run. Give the project's source"
            )
        machine = self._machine()
        # The other workers of the run need not spend the same time on the same failure.
        key = hashlib.sha256(repr((self.recipe, self.folder, machine)).encode()).hexdigest()
        note = Path(self.settings.notes, key) if self.settings.notes else None
        if note and note.is_file():
            raise building.NotBuilt(note.read_text("utf-8"))
        try:
            built = building.build(self.recipe, self.folder, machine, self.settings.limit, self._show)
        except building.NotBuilt as error:
            if note:
                self._note(note, str(error))
            raise
        library = ctypes.CDLL.__new__(ctypes.CDLL)
        try:
            _open_library(library, str(built.library))
        except OSError as error:
            reason = str(error).removeprefix(f"{built.library}: ")[:300]
            raise building.NotBuilt(f"it does not load: {reason}") from None
        ACTIVITY.follow(library, built.units, self.folder, machine)
        self._library = library
        for action in self.after_loading:
            action()

    def _machine(self) -> Machine:
        try:
            found = toolkit.at(self.settings.nvcc) or toolkit.obtain(Index(offline=self.settings.offline))
        except HarnessError as error:
            raise building.NotBuilt(str(error)) from None
        major, minor = torch.cuda.get_device_capability()
        return Machine(found, 10 * major + minor, self.settings.is_emulated)

    def _show(self, step: str) -> None:
        if self.settings.notes:  # The main process watches this file, and waits for as long as it is renewed.
            self._note(Path(self.settings.notes, str(os.getpgrp())), step)
        elif step != self._shown:
            print(f"harness: {step}", file=sys.__stderr__)
        self._shown = step

    def _note(self, path: Path, text: str) -> None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(f"{path}.{os.getpid()}")
            draft.write_text(text, "utf-8")
            draft.replace(path)
