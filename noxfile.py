"""Each session pins an environment and calls `harness` or pytest.

To run on the torch that is already installed, pass nox's own `--no-venv`.
"""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import nox

PINNED = ["torch==2.13.0", *(["triton==3.7.1"] if sys.platform == "linux" else [])]
# The ends of the range in harness/targets/toolchain.py.
OLDEST_AND_NEWEST_TRITON = ["3.6.0", "3.9.0"]
DEVICE_TESTS = ["tests/device/test_checks.py", "tests/device/test_running.py"]

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = (
    "virtualenv"  # And so pip, whose configuration says which torch build to take.
)
nox.options.reuse_venv = "yes"
_HEADER_FOLDERS = """
import json
from harness.targets.extensions import commands, toolkit
from harness.targets.index import Index
machine = commands.Machine(toolkit.obtain(Index()), 90, is_emulated=True)
print(json.dumps([*machine.system_folders, str(commands.RUNTIME / "include")]))
"""


def install(session: nox.Session, extras: str = "") -> None:
    """Once for each pyproject.toml, so that a second run needs no network."""
    if session.venv_backend == "none":
        return
    stamp = Path(session.virtualenv.location, "installed")
    wanted = hashlib.sha256(Path("pyproject.toml").read_bytes() + repr(PINNED).encode()).hexdigest()
    if not stamp.is_file() or stamp.read_text() != wanted:
        session.install(*PINNED, "--editable", f".{extras}")
        stamp.write_text(wanted)


def python(session: nox.Session, module: str, *arguments: str, success_codes: Sequence[int] = (0,)) -> None:
    interpreter = sys.executable if session.venv_backend == "none" else "python"
    session.run(interpreter, "-m", module, *arguments, success_codes=success_codes)


@nox.session
def compare(session: nox.Session) -> None:
    """Compare releases: nox -s compare -- OLD NEW [NEWER ...] [flags]"""
    install(session)
    python(session, "harness", "compare", *session.posargs)


@nox.session
def gate(session: nox.Session) -> None:
    """Compare, and fail on a regression: nox -s gate -- [OLD NEW] [flags]"""
    install(session)
    python(session, "harness", "gate", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time a target's workloads with pytest-benchmark: nox -s bench -- [--target 1.10.2] [--op GLOB]

    With no arguments it times `impl`, and ends with the table of `impl` beside its peers.
    """
    install(session)
    python(session, "pytest", "-p", "harness.bench", "--pyargs", "harness.bench", *session.posargs)
    if not session.posargs:
        python(session, "benchmarks.impl_speed", success_codes=[0, 3])  # Without a GPU no goal is judged.


@nox.session
def mutants(session: nox.Session) -> None:
    """Score the detection of planted faults: nox -s mutants -- [TARGET ...] [--count N] [--journal FILE]"""
    install(session)
    python(session, "benchmarks.mutants", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests: nox -s tests -- [quick | PYTEST_ARGUMENT ...]

    `quick` runs those that install and compare nothing. The slowest run only with `-m extended`.
    """
    install(session, "[test]")
    quick_or_all = "not extended and not slow" if session.posargs == ["quick"] else "not extended"
    usual = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadgroup", "-m", quick_or_all]
    python(session, "pytest", *(usual if session.posargs in ([], ["quick"]) else session.posargs))


@nox.session(venv_backend="none")
@nox.parametrize("triton", OLDEST_AND_NEWEST_TRITON, ids=["oldest", "newest"])
def device(session: nox.Session, triton: str) -> None:
    """Run the device's tests on the oldest and the newest Triton, after `nox -s tests`.

    Each Triton goes in a folder ahead of the tests' environment, so that torch is not installed again.
    Where that environment does not exist, the one that nox runs in is used.
    """
    if sys.platform != "linux":
        session.skip("Triton runs on Linux only.")
    of_the_tests = session.cache_dir.resolve().parent / "tests/bin/python"
    interpreter = str(of_the_tests) if of_the_tests.exists() else sys.executable
    folder = session.cache_dir.resolve() / f"triton-{triton}"
    if not (folder / "installed").is_file():
        into_folder = ["--quiet", "--no-deps", "--upgrade", "--target", str(folder)]
        session.run(interpreter, "-m", "pip", "install", *into_folder, f"triton=={triton}")
        (folder / "installed").touch()
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    session.run(interpreter, "-m", "pytest", *DEVICE_TESTS, *session.posargs, env={"PYTHONPATH": path})


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types, the import rules and the C++."""
    install(session, "[lint]")
    python(session, "ruff", "check", ".")
    python(session, "ruff", "format", "--check", ".")
    python(session, "mypy")
    session.run("lint-imports")
    native = sorted(str(path) for kind in ("*.cpp", "*.h") for path in Path("harness").rglob(kind))
    session.run("clang-format", "--dry-run", "--Werror", *native)
    folders = json.loads(str(session.run("python", "-c", _HEADER_FOLDERS, silent=True)))
    headers = [part for folder in folders for part in ("-isystem", folder)]
    defines = ["-DHAS_CUDA_TIMER", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    warnings = ["-fsyntax-only", "-std=c++20", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
    units = [path for path in native if path.endswith(".cpp")]
    session.run("c++", *warnings, *defines, *headers, *units, external=True)
