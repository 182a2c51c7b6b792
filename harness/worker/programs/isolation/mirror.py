"""A private, writable view of the file system, made of symbolic links until something is written.

The mirror of `/a/b` is `ROOT/a/b`. A folder is either a link to the real one, or is *expanded*: a folder of
its own with a link for each entry. Writing a file expands the folders above it and puts a copy in the place
of its link. Deleting one removes only the link.
"""

import collections
import contextlib
import os
import shutil
from collections.abc import Callable, Sequence

MOST_COPIED_BYTES = 2**29
MOST_COPIED_ENTRIES = 5_000
_NOT_COPIED = ("__pycache__", "node_modules")


class Mirror:
    def __init__(self, root: str, shared: Sequence[str]) -> None:
        self.root = root
        self.shared = shared
        """Folders that every run uses as they are, such as caches."""
        self.on_write: Callable[[], None] = lambda: None
        """Called whenever something is about to change in the mirror."""

    def is_shared(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.shared)

    def for_reading(self, path: str) -> str:
        """Where the content of an absolute path is now."""
        mirrored = self._mirrored(path)
        if mirrored is None:
            return path
        return self._real(mirrored) if self._is_untouched(mirrored) else mirrored

    def for_listing(self, path: str) -> str:
        """Subfolders must not show as links, or `os.walk` would pass them by."""
        found = self.for_reading(path)
        if is_within(found, self.root):
            with contextlib.suppress(OSError):
                for name in os.listdir(found):
                    self._expand(os.path.join(found, name))
        return found

    def for_changing(self, path: str) -> str:
        """A path whose entry can be created or removed. Its last part is not followed."""
        mirrored = self._mirrored(path)
        if mirrored is None:
            return path
        self.on_write()
        folder, name = os.path.split(mirrored)
        folder = self._resolved(folder, 0)
        if is_within(folder, self.root):
            self._expand(folder)
        return os.path.join(folder, name)

    def for_writing(self, path: str, keeps_content: bool = True) -> str:
        """A path whose content can be changed."""
        mirrored = self._mirrored(path)
        if mirrored is None:
            return path
        self.on_write()
        mirrored = self._resolved(mirrored, 0)
        if is_within(mirrored, self.root):
            self._expand(mirrored)
            if os.path.islink(mirrored) and os.path.isfile(mirrored):
                self._copy(mirrored, keeps_content)
        return mirrored

    def for_moving(self, path: str) -> str:
        """A link that was moved would still lead to the real file, so the whole tree is copied first."""
        mirrored = self.for_changing(path)
        if not is_within(mirrored, self.root) or os.path.islink(self._real(mirrored)):
            return mirrored
        self.for_writing(mirrored)
        if os.path.isdir(mirrored) and not os.path.islink(mirrored):
            for name in os.listdir(mirrored):
                self.for_moving(os.path.join(mirrored, name))
        return mirrored

    def copy_folder(self, path: str) -> str:
        """Copies what native code or another program may write to: the top levels first, up to the limits."""
        top = self._resolved(self.root + os.path.realpath(path), 0, follows_shared=False)
        self._expand(top)
        bytes_left = MOST_COPIED_BYTES
        entries_left = MOST_COPIED_ENTRIES
        folders = collections.deque([top])
        while folders and entries_left > 0:
            folder = folders.popleft()
            for name in sorted(os.listdir(folder))[:entries_left]:
                entries_left -= 1
                entry = os.path.join(folder, name)
                real = self._real(entry)
                if not os.path.islink(entry) or os.path.islink(real) or not os.access(real, os.R_OK):
                    continue
                with contextlib.suppress(FileNotFoundError):  # Another program has just removed it.
                    if os.path.isdir(real) and self._is_worth_copying(real):
                        self._expand(entry)
                        if not os.path.islink(entry):
                            folders.append(entry)
                    elif os.path.isfile(real) and os.path.getsize(real) <= bytes_left:
                        bytes_left -= os.path.getsize(real)
                        self._copy(entry, keeps_content=True)
        return top

    def _is_worth_copying(self, folder: str) -> bool:
        name = os.path.basename(folder)
        if name.startswith(".") or name in _NOT_COPIED or os.path.exists(os.path.join(folder, "pyvenv.cfg")):
            return False
        if folder in self.shared or is_within(self.root, folder):
            return False
        return len(os.listdir(folder)) <= MOST_COPIED_ENTRIES

    def _mirrored(self, path: str) -> str | None:
        if is_within(path, self.root):
            return path
        return None if self.is_shared(path) else self.root + path.rstrip("/")

    def _real(self, mirrored: str) -> str:
        return mirrored.removeprefix(self.root) or "/"

    def _is_untouched(self, mirrored: str) -> bool:
        """Whether it, or a folder above it, is still a link to the real one."""
        while is_within(mirrored, self.root):
            if os.path.islink(mirrored) and os.readlink(mirrored) == self._real(mirrored):
                return True
            mirrored = os.path.dirname(mirrored)
        return False

    def _resolved(self, mirrored: str, hops: int, follows_shared: bool = True) -> str:
        """With the user's own links followed inside the mirror, and every folder above it expanded."""
        if mirrored == self.root or not is_within(mirrored, self.root) or hops > 40:
            return mirrored
        folder, name = os.path.split(mirrored)
        folder = self._resolved(folder, hops, follows_shared)
        if not is_within(folder, self.root):
            return os.path.join(folder, name)
        self._expand(folder)
        mirrored = os.path.join(folder, name)
        if not os.path.islink(mirrored):
            return mirrored
        target = os.readlink(mirrored)
        if target == self._real(mirrored):
            if not os.path.islink(target):
                return target if follows_shared and target in self.shared else mirrored
            target = os.readlink(target)
        target = os.path.normpath(os.path.join(folder, target))
        return self._resolved(self._mirrored(target) or target, hops + 1, follows_shared)

    def _expand(self, mirrored: str) -> None:
        real = self._real(mirrored)
        if not os.path.islink(mirrored) or os.path.islink(real) or not os.path.isdir(real):
            return
        names = os.listdir(real) if os.access(real, os.R_OK) else []
        with contextlib.suppress(
            FileNotFoundError, FileExistsError, IsADirectoryError
        ):  # Another process did.
            os.unlink(mirrored)
            os.mkdir(mirrored)
            for name in names:
                os.symlink(os.path.join(real, name), os.path.join(mirrored, name))

    def _copy(self, mirrored: str, keeps_content: bool) -> None:
        real = os.readlink(mirrored)
        os.unlink(mirrored)
        if keeps_content:
            shutil.copy2(real, mirrored)
        else:
            os.close(os.open(mirrored, os.O_CREAT | os.O_WRONLY, os.stat(real).st_mode))


def create(root: str, shared: Sequence[str]) -> Mirror:
    os.symlink("/", root)
    return Mirror(root, shared)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")
