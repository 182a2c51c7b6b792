"""Sends the file calls of this process to a mirror: Python's own, and those of the usual native writers."""

import builtins
import contextlib
import functools
import importlib
import io
import os
import shutil
import sys
import threading
import tokenize
from collections.abc import Callable
from typing import Any

import torch

from harness.device.children import after_import
from harness.worker.programs.isolation.mirror import Mirror, is_within

Locate = Callable[[str], str]
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Busy(threading.local):
    """The mirror makes file calls of its own, on paths that are final."""

    is_set = False


_busy = _Busy()


def install(mirror: Mirror) -> None:
    def by_mode(args: Any, kwargs: Any) -> Locate:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        if set(mode).isdisjoint("wax+"):
            return mirror.for_reading
        return functools.partial(mirror.for_writing, keeps_content="w" not in mode)

    def by_flags(args: Any, kwargs: Any) -> Locate:
        flags = args[1] if len(args) > 1 else kwargs.get("flags", 0)
        return mirror.for_writing if flags & _WRITING_FLAGS else mirror.for_reading

    def for_removing_folder(path: str) -> str:
        return mirror.for_writing(mirror.for_changing(path))

    def for_entering(path: str) -> str:
        return path if is_within(path, mirror.root) or mirror.is_shared(path) else mirror.copy_folder(path)

    _redirect(builtins, "open", {0: "file"}, by_mode)
    io.open = builtins.open
    _redirect(os, "open", {0: "path"}, by_flags)
    single: dict[Locate, tuple[str, ...]] = {
        mirror.for_reading: ("stat", "lstat", "access", "readlink", "listdir"),
        mirror.for_listing: ("scandir",),
        mirror.for_changing: ("mkdir", "remove", "unlink", "mkfifo"),
        mirror.for_writing: ("chmod", "chown", "truncate", "utime", "setxattr"),
        for_removing_folder: ("rmdir",),
        for_entering: ("chdir",),
    }
    for locate, functions in single.items():
        for name in functions:
            if hasattr(os, name):
                _redirect(os, name, {0: "path"}, _always(locate))
    # Imports bypass `os` and `open`, and a package may import code that it has just written.
    for module, name in (("_io", "open_code"), ("posix", "stat"), ("posix", "listdir")):
        _redirect(sys.modules[module], name, {0: "path"}, _always(mirror.for_reading))
    _redirect(tokenize, "open", {0: "filename"}, _always(mirror.for_reading))  # For a kernel's source.
    _redirect(os, "symlink", {1: "dst"}, _always(mirror.for_changing))
    for name in ("rename", "replace", "link"):
        _redirect(os, name, {0: "src"}, _always(mirror.for_moving))
        _redirect(os, name, {1: "dst"}, _always(mirror.for_changing))
    _redirect(shutil, "rmtree", {0: "path"}, _always(for_removing_folder))
    _redirect(torch, "save", {1: "f"}, _always(functools.partial(mirror.for_writing, keeps_content=False)))

    def redirect_safetensors() -> None:
        module = importlib.import_module("safetensors")
        _redirect(module, "serialize_file", {1: "filename"}, _always(mirror.for_writing))
        _redirect(module, "safe_open", {0: "filename"}, _always(mirror.for_reading))

    if "safetensors" in sys.modules:
        redirect_safetensors()
        # Its submodules have taken the functions by name.
        for name in ("serialize_file", "safe_open"):
            if hasattr(sys.modules.get("safetensors.torch"), name):
                setattr(sys.modules["safetensors.torch"], name, getattr(sys.modules["safetensors"], name))
    else:
        after_import("safetensors", redirect_safetensors)
    _redirect(importlib.import_module("sqlite3"), "connect", {0: "database"}, _always(_database(mirror)))


def _database(mirror: Mirror) -> Locate:
    def locate(path: str) -> str:
        is_special = os.path.basename(path) == ":memory:" or "/file:" in path
        return path if is_special else mirror.for_writing(path)

    return locate


def _always(locate: Locate) -> Callable[[Any, Any], Locate]:
    return lambda args, kwargs: locate


def _redirect(owner: Any, name: str, parameter: dict[int, str], choose: Callable[[Any, Any], Locate]) -> None:
    """`parameter` is the position and the name of the argument that holds the path."""
    stock = getattr(owner, name)
    ((position, keyword),) = parameter.items()
    relative_to = {"src": "src_dir_fd", "dst": "dst_dir_fd"}.get(keyword, "dir_fd")

    def redirected(*args: Any, **kwargs: Any) -> Any:
        given = args[position] if len(args) > position else kwargs.get(keyword)
        if _busy.is_set or not isinstance(given, str | bytes | os.PathLike) or not os.fspath(given):
            return stock(*args, **kwargs)
        folder = kwargs.get(relative_to, kwargs.get("dir_fd"))
        found = _located(given, folder, choose(args, kwargs))
        if len(args) > position:
            return stock(*args[:position], found, *args[position + 1 :], **kwargs)
        return stock(*args, **{**kwargs, keyword: found})

    # A partial does not become a method when a class holds it, as the function that it replaces did not.
    setattr(owner, name, functools.update_wrapper(functools.partial(redirected), stock, updated=()))
    for capable in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if stock in capable:
            capable.add(getattr(owner, name))


def _located(given: Any, folder: int | None, locate: Locate) -> Any:
    """The path as it was given, if that already leads to the right place."""
    _busy.is_set = True
    try:
        with contextlib.suppress(
            OSError, ValueError
        ):  # The call itself will say what is wrong with the path.
            start = os.getcwd() if folder is None else os.readlink(f"/proc/self/fd/{folder}")
            path = os.path.normpath(os.path.join(start, os.fsdecode(given)))
            found = locate(path)
            if found != path:
                return os.fsencode(found) if isinstance(given, bytes) else found
        return given
    finally:
        _busy.is_set = False
