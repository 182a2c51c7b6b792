import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.cli import main
from tests.support.fork_server import ForkServer
from tests.support.local_index import LocalIndex


@dataclass
class Done:
    status: int
    out: str
    err: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def words(self):
        """The output without its line breaks, which depend on the terminal."""
        return " ".join(self.out.split())

    def found(self, **wanted):
        return [f for f in self.report["findings"] if all(f[key] == value for key, value in wanted.items())]

    def classes(self, **wanted):
        return {finding["input_class"] for finding in self.found(**wanted)}

    def reproduce(self, finding, release):
        """Run the finding's script, with the package from this folder."""
        command = [sys.executable, self.folder / finding["reproducer"]]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release)}, capture_output=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    # For the subprocesses that tests start, where the checkout is not installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )
    os.environ.pop(
        "PYTHONDONTWRITEBYTECODE", None
    )  # Or each of them compiles the harness and the release anew.
    os.environ["HARNESS_CACHE"] = _with_the_device(
        tmp_path_factory.mktemp("cache with spaces é"), pytestconfig
    )


def _with_the_device(cache, pytestconfig):
    """The compiled device is named after its sources, so all workers and later test runs can share it."""
    cache.mkdir(exist_ok=True)
    (cache / "devices").symlink_to(pytestconfig.cache.mkdir("devices"))
    return str(cache)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch, pytestconfig):
    """It holds only the compiled device."""
    monkeypatch.setenv("HARNESS_CACHE", _with_the_device(tmp_path / "my caché", pytestconfig))


@pytest.fixture(scope="session", autouse=True)
def forked_launchers(private_cache):
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            patch.setattr("harness.worker.process.subprocess", ForkServer())
        yield


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty cache, and a pip that knows only an index on this machine."""
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    served = LocalIndex(tmp_path / "served")
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{served.host}/simple")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "my caché"))
    yield served
    served.stop()


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    """Run the command line in this process, in a scratch folder unless another is given."""

    def run(*arguments, cwd=None):
        folder, out, err = (
            tmp_path_factory.mktemp("run"),
            io.TextIOWrapper(io.BytesIO(), "utf-8"),
            io.StringIO(),
        )
        arguments = [str(argument) for argument in arguments]
        if arguments[0] in ("compare", "gate", "check", "merge") and "--out" not in arguments:
            arguments += ["--out", str(folder)]
        with (
            contextlib.chdir(cwd or folder),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                status = main(arguments)
            except SystemExit as exit:
                status = exit.code
        out.seek(0)
        return Done(status, out.read(), err.getvalue(), folder)

    return run


@pytest.fixture(scope="session")
def write():
    def files(folder, contents):
        for name, text in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        return folder

    return files


@pytest.fixture(scope="session")
def git():
    def run(folder, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.run(
            ["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, text=True
        ).stdout

    return run


@pytest.fixture
def pull_request(cli, git, write, tmp_path):
    """Commit `files`, then gate these edits of them: a new text, a pair to replace, or None to delete."""

    def gate(files, edits, *flags, settings='pytest = ["tests"]'):
        table = f'[tool.harness]\npackage = "toy"\nunchecked = "fail"\n{settings}\n'
        write(tmp_path, {"pyproject.toml": table, **files})
        for step in (["init"], ["add", "."], ["commit", "-m", "base"]):
            git(tmp_path, *step)
        for name, edit in edits.items():
            path = tmp_path / name
            if edit is None:
                path.unlink()
            elif isinstance(edit, str):
                write(tmp_path, {name: edit})
            else:
                assert edit[0] in path.read_text()
                path.write_text(path.read_text().replace(*edit))
        return cli(
            "gate", "git:HEAD", ".", "--only", "numerics", "--no-causes", "--cases", 1, *flags, cwd=tmp_path
        )

    return gate
