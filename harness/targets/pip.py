"""Runs pip, and reads from its output what went wrong."""

import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.common.errors import HarnessError, require_room, without_credentials

# Settings that are meant for the user's own installs, or that would hide the output which is read here.
_SWITCHES = (
    "USER",
    "REQUIRE_VIRTUALENV",
    "REQUIRE_HASHES",
    "QUIET",
    "VERBOSE",
    "DRY_RUN",
    "NO_DEPS",
    "UPGRADE",
)
_PLACES = ("TARGET", "PYTHON", "REQUIREMENT", "EDITABLE")
_NEUTRAL = {f"PIP_{name}": "0" for name in _SWITCHES} | {f"PIP_{name}": "" for name in _PLACES}


class PipFailed(HarnessError):
    """Its text is all that pip, or a build back end, said."""

    @property
    def unmet(self) -> str | None:
        """The package of which pip found no version that suits."""
        found = re.search(r"No matching distribution found for ([\w.-]+)", str(self))
        return found[1] if found else None


def run(arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    program = (
        [str(Path(__file__).with_name("fetch_only.py"))] if arguments[0] == "download" else ["-m", "pip"]
    )
    flags = ["--disable-pip-version-check", "--no-input", "--no-color"]
    return run_tool([sys.executable, "-P", *program, *arguments, *flags], {**_NEUTRAL, **environment})


def run_tool(command: Sequence[str], environment: Mapping[str, str], folder: str | None = None) -> str:
    """pip or a build back end. An interruption ends all that it has started."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "TMPDIR": scratch, **environment},
            encoding="utf-8",
            errors="replace",
            process_group=0,
        ) as process,
    ):
        try:
            output = process.communicate()[0]
        except BaseException:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # With the compilers that it started.
            raise
    if not process.returncode:
        return output
    require_room(output)
    raise PipFailed(output)


def hosts_only(text: str) -> str:
    """Some private indexes take their token in a URL's path."""
    text = re.sub(r"https?://([\w.-]*(?::\d+(?=/))?)\S*", r"\1", without_credentials(text))
    return re.sub(r"( with url|(?<=\)')): /\S+", "", text)


def last_words(output: str) -> str:
    """The lines of pip's or a compiler's output that say what went wrong."""
    lines = [line.strip() for line in hosts_only(output).splitlines() if line.strip()]
    if "ERROR: Exception:" in lines:  # pip's own traceback, as when a download breaks off.
        return f"  {lines[-1][:300]}"
    telling = [
        line
        for line in lines
        if re.search(r"error|requires|conflict", line, re.IGNORECASE)
        and not re.search(r"subprocess|not a problem with pip|^(raise|with|File|WARNING)\b", line)
    ]
    return "\n".join(f"  {line[:300]}" for line in list(dict.fromkeys(telling))[:8] or lines[-8:])


def other_python(output: str, version: str = "") -> str:
    """What to say of a release that pip turned down for its Requires-Python; empty if it did not."""
    needed = re.search(r"requires a different Python: \S+ not in '(.+)'", output)
    if version and not needed:
        needed = re.search(rf"[:;] {re.escape(version)}(?:\.0)* Requires-Python ([^;\n]+)", output)
    if not needed:
        return ""
    return (
        f"needs Python {needed[1]}, and this is {platform.python_version()}. Run the harness on a Python "
        "that both releases accept."
    )
