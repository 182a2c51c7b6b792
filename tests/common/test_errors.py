"""An error is quoted by its first words, however many blank lines come before them."""

from pathlib import Path

import pytest

from harness.common.errors import first_line
from harness.worker.failures import _one_line, import_failure

BLANKS = ["", "\n", "\r\n", " \n\t\n    "]


@pytest.mark.parametrize("blank", BLANKS)
def test_blank_lines_are_skipped(blank):
    error = OSError(f"{blank}no driver\nInstall one.\n")
    assert (first_line(str(error)), first_line(blank)) == ("no driver", "")
    assert (_one_line(error), _one_line(OSError(blank))) == ("OSError: no driver", "OSError")
    assert first_line(import_failure(error, Path("release"), "package").message) == "OSError: no driver"


@pytest.mark.parametrize("blank", BLANKS)
def test_a_compiler_s_reason_follows_its_position(blank):
    error = ValueError(f"{blank}at 3:4:\n  x = y\n      ^\ny is not defined")
    assert _one_line(error) == "ValueError: at 3:4: y is not defined"


@pytest.mark.slow
def test_a_script_s_error_and_a_call_s_error_are_quoted(cli, write, tmp_path):
    files = {
        "old/toy/__init__.py": "def f(x):\n    return x + 1",
        "new/toy/__init__.py": "def f(x):\n    raise OSError('\\n\\n  no driver\\nInstall one.')",
        "train.py": "import torch, toy\ntoy.f(torch.ones(2))\nraise OSError('\\r\\n no data set')",
    }
    flags = ["--script", "train.py", "--only", "numerics", "--no-causes", "--cases", 1]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    assert "OSError: no driver" in done.words
    assert "OSError at train.py:3: no data set" in done.words
