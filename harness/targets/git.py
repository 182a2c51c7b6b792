"""Reads git repositories. Nothing here changes a user's checkout, its index or its refs."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.common.errors import HarnessError, UsageError

# A transfer that has stalled for two minutes ends, unless the user has set another limit.
_PATIENCE = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "120"}


class GitFailed(HarnessError):
    pass


@dataclass(frozen=True)
class Commit:
    """Where a project's files come from."""

    folder: Path
    name: str
    prefix: str
    """The project's folder within the repository."""


def git(folder: Path, *arguments: str, **environment: str) -> str:
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env={**_PATIENCE, **os.environ, "GIT_TERMINAL_PROMPT": "0", **environment},
            check=False,
        )
    except FileNotFoundError:
        raise GitFailed("git is not installed. Install it, or name the targets as folders.") from None
    if done.returncode:
        raise GitFailed(done.stderr.strip())
    return done.stdout.rstrip("\n")


def _deepen(folder: Path) -> str:
    if git(folder, "rev-parse", "--is-shallow-repository") != "true":
        return ""
    return (
        " This clone is shallow. Run: git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'"
        " (with actions/checkout, set fetch-depth: 0)."
    )


def _require_repository(folder: Path) -> None:
    try:
        git(folder, "rev-parse", "--git-dir")
    except GitFailed as failure:
        raise UsageError(f"Run this in a git repository, or name two targets. ({failure})") from None


def commit_of(folder: Path, ref: str) -> str:
    _require_repository(folder)
    try:
        return git(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitFailed:
        raise HarnessError(
            f"This repository has no branch, tag or commit {ref!r}.{_deepen(folder)}"
        ) from None


def head_of(folder: Path) -> Commit | None:
    """None if the folder is no part of a repository that has a commit."""
    with suppress(GitFailed):
        if git(folder, "ls-files"):
            return Commit(folder, git(folder, "rev-parse", "HEAD"), git(folder, "rev-parse", "--show-prefix"))
    return None


def merge_base(folder: Path) -> str:
    """Where the current branch left the branch that it will be merged into."""
    _require_repository(folder)
    branches = ["origin/HEAD", "origin/main", "origin/master", "main", "master"]
    named = os.environ.get("GITHUB_BASE_REF") or os.environ.get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
    if named:
        branches = [f"origin/{named}", named]
    for branch in branches:
        try:
            return git(folder, "merge-base", "--end-of-options", branch, "HEAD")
        except GitFailed:
            continue
    advice = _deepen(folder) or " Name the base yourself: harness gate git:BRANCH ."
    raise HarnessError(f"No merge base with {' or '.join(branches)} was found.{advice}")


def export(folder: Path, commit: str, tree: Path) -> None:
    """Write the files that `folder` has at `commit` into `tree`, with those of checked-out submodules."""
    top = Path(git(folder, "rev-parse", "--show-toplevel"))
    inside = f"{commit}:{git(folder, 'rev-parse', '--show-prefix')}"
    with tempfile.TemporaryDirectory() as scratch:
        # An index of our own. `git archive` would drop whatever is marked export-ignore.
        index = str(Path(scratch, "index"))
        git(top, "read-tree", "--no-sparse-checkout", inside, GIT_INDEX_FILE=index)
        git(top, "checkout-index", "--all", f"--prefix={tree}/", GIT_INDEX_FILE=index)
    for entry in git(top, "ls-tree", "-r", "-z", inside).split("\0"):
        if entry.startswith("160000"):
            details, name = entry.split("\t", 1)
            if (folder / name / ".git").exists():
                export(folder / name, details.split()[2], tree / name)


def changed_since(top: Path, commit: str) -> list[str]:
    """The files of the working tree that differ from this commit's, untracked ones included."""
    # With --name-only it would also list each file that was only touched since the index was written.
    counts = git(top, "diff-index", "--numstat", "--no-renames", "-z", commit, "--")
    tracked = "\0".join(each.split("\t", 2)[-1] for each in counts.split("\0"))
    untracked = git(top, "ls-files", "-z", "--others", "--exclude-standard")
    return [name for name in f"{tracked}\0{untracked}".split("\0") if name]


def content(top: Path, commit: str, name: str) -> bytes | None:
    """Of a text file at this commit, but for its line endings. None if there is no such file."""
    try:
        return git(top, "cat-file", "blob", f"{commit}:{name}").encode(errors="surrogateescape") + b"\n"
    except GitFailed:
        return None


def _in_scratch(tree: Path, *arguments: str) -> None:
    """Whatever the user's own configuration says."""
    environment = {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_DIR": str(tree / ".git"),
        "GIT_WORK_TREE": str(tree),
        "GIT_INDEX_FILE": str(tree / ".git/index"),
    }
    git(tree, "-c", "user.name=kernel-harness", "-c", "user.email=", *arguments, **environment)


def make_repository(tree: Path) -> None:
    """Commit all of a scratch tree's files."""
    _in_scratch(tree, "init", "--quiet")
    _in_scratch(tree, "add", "--all", "--force")
    _in_scratch(tree, "commit", "--quiet", "-m", "A copy")


def lend_history(source: Commit, top: Path) -> None:
    """Make a scratch copy a checkout of `source`, in which all the files that it holds are tracked.

    It borrows the objects, where a clone would copy them, and would miss a commit that no branch has.
    """

    def path_of(name: str) -> Path:
        return (source.folder / git(source.folder, "rev-parse", "--git-path", name)).resolve()

    _in_scratch(
        top, "init", "--quiet", f"--object-format={git(source.folder, 'rev-parse', '--show-object-format')}"
    )
    (top / ".git/objects/info/alternates").write_bytes(os.fsencode(path_of("objects")) + b"\n")
    if path_of("shallow").is_file():
        shutil.copy(path_of("shallow"), top / ".git/shallow")
    tags = git(source.folder, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (top / ".git/packed-refs").write_bytes(os.fsencode(tags + "\n" if tags else ""))
    _in_scratch(top, "update-ref", "--no-deref", "HEAD", source.name)
    _in_scratch(top, "read-tree", "HEAD")
    # A build may update its submodules. Their files are copied with the rest, so that is to do nothing.
    with contextlib.suppress(GitFailed):  # It has none.
        listed = git(top, "config", "--null", "--file=.gitmodules", "--get-regexp", r"^submodule\..*\.path$")
        for key, _, path in (entry.partition("\n") for entry in listed.split("\0")[:-1]):
            if (top / path).resolve().is_relative_to(top.resolve()):
                (top / path).mkdir(parents=True, exist_ok=True)
            _in_scratch(top, "config", f"{key.removesuffix('path')}update", "none")
    _in_scratch(top, "add", "--all", "--force", "--", f":(literal){source.prefix or '.'}")


def fetch(url: str, ref: str, folder: Path) -> str:
    """Fetch `ref` into a new repository in `folder`, and return its commit."""
    git(folder, "init", "--quiet")
    try:
        try:
            git(folder, "fetch", "--quiet", "--depth=1", "--end-of-options", url, ref)
            return commit_of(folder, "FETCH_HEAD")
        except GitFailed:  # Servers only hand out names and whole hashes.
            git(
                folder,
                "fetch",
                "--quiet",
                "--tags",
                "--end-of-options",
                url,
                "+refs/heads/*:refs/remotes/o/*",
            )
            return commit_of(folder, ref)
    except GitFailed as failure:
        raise HarnessError(
            f"Could not fetch {ref} from {url} ({failure}). Check the URL, the ref and the network."
        ) from None


def fetch_history(url: str, ref: str, folder: Path) -> None:
    """What `fetch` left out and a build may derive its version from: the earlier commits, and the tags."""
    with suppress(GitFailed):  # If it was fetched whole, there is no more.
        git(
            folder,
            "fetch",
            "--quiet",
            "--unshallow",
            "--tags",
            "--filter=blob:none",
            "--end-of-options",
            url,
            ref,
        )


def working_files(folder: Path) -> list[Path] | None:
    """The tracked and the untracked files that git does not ignore; None if git knows none here."""
    try:
        listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    except GitFailed:
        return None
    files: list[Path] = []
    for path in (folder / name for name in listed.split("\0") if name):
        if (path / ".git").exists():
            files += working_files(path) or []
        elif path.is_file() or path.is_symlink():
            files.append(path)
    return files or None
