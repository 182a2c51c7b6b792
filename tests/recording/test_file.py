"""`harness record`, and its file as something that a stranger may hand over."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.common.errors import UsageError
from harness.recording import file, names
from tests.recording.toy import OPS, PACKAGE, SCRIPT

FORMAT_1 = Path(__file__).parents[1] / "fixtures/toy-format-1.calls"
"""Of `toy.SCRIPT`. It is never written again."""


def record(folder, *arguments):
    command = [
        sys.executable,
        "-m",
        "harness",
        "record",
        "--package",
        "toy",
        "--out",
        "out.calls",
        *arguments,
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def project(write, tmp_path):
    return write(tmp_path, {"toy/__init__.py": PACKAGE, "train.py": SCRIPT})


@pytest.mark.slow
def test_thousands_of_calls_leave_a_few(project):
    done = record(project, "train.py", "3000")
    assert (done.returncode, "not recorded: toy.apply at train.py:18" in done.stderr) == (0, True), (
        done.stderr
    )
    calls = file.load(project / "out.calls").calls
    assert {call.op for call in calls} == OPS and len(calls) <= len(OPS) + 2
    assert str(project).encode() not in (project / "out.calls").read_bytes()


@pytest.mark.slow
def test_a_call_that_runs_new_code_is_kept_beside_those_of_its_signature(write, tmp_path):
    package = "def f(x):\n    if len(x) > 100:\n        return -x\n    return x + 1\n"
    script = "import os, torch, toy\nfor n in range(2, 200):\n    toy.f(torch.ones(n))\nos.abort()"
    write(tmp_path, {"toy/__init__.py": package, "loop.py": script})
    assert record(tmp_path, "-m", "loop").returncode == 134
    recording = file.load(tmp_path / "out.calls")
    first, second, third = (file.args_of(call)["x"].shape[0] for call in recording.calls)
    assert first < second < 100 < third
    assert "status 134" in recording.programs[0].failure


@pytest.mark.slow
def test_a_recording_of_format_1_is_still_checked(cli, write, tmp_path):
    write(
        tmp_path,
        {
            "old/toy/__init__.py": PACKAGE,
            "new/toy/__init__.py": PACKAGE.replace("2 * _helper", "3 * _helper"),
        },
    )
    done = cli(
        "gate",
        "old",
        "new",
        "--calls",
        FORMAT_1,
        "--only",
        "numerics",
        "--no-causes",
        "--cases",
        1,
        cwd=tmp_path,
    )
    assert {f["op"] for f in done.found(aspect="forward", input_class="ordinary", status="same")} == OPS
    assert {f["op"] for f in done.found(status="regressed")} == {"toy.Square", "toy.Norm"}


def edited(old, new):
    recording = file.load(FORMAT_1)
    assert any(old in call.args for call in recording.calls)
    calls = [replace(call, args=call.args.replace(old, new)) for call in recording.calls]
    return file.to_bytes(replace(recording, calls=calls))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "is not a kernel-harness recording"),
        (lambda: b"\x80\x04cos\nsystem\n.", "is not a kernel-harness recording"),
        (lambda: FORMAT_1.read_bytes()[:-1], "was cut short or changed"),
        (lambda: FORMAT_1.read_bytes()[:28], "was cut short or changed"),
        (lambda: FORMAT_1.read_bytes().replace(b"recording 1", b"recording 2"), "Upgrade kernel-harness"),
        (lambda: file.to_bytes(replace(file.load(FORMAT_1), samples=[])), "values are missing"),
        (lambda: edited('"toy.Square.apply"', '"toy.f(); import os"'), "is damaged"),
        (lambda: edited("[6, 8]", "[6000000000, 8000000]"), "past the limits"),
        (lambda: edited('"eps": 0.5', '"eps": ' + "[" * 50 + "]" * 50), "nested past"),
        (lambda: edited('"(kind)": "slice"', '"(kind)": "eval"'), "is damaged"),
        (lambda: edited('"grad": false', '"dtype": "load"'), "no dtype"),
    ],
)
def test_a_file_that_is_foreign_cut_short_or_forged_is_refused(tmp_path, content, words):
    (tmp_path / "given").write_bytes(content())
    with pytest.raises(UsageError, match=words):
        file.load(tmp_path / "given")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "given").open("wb") as sparse:
        sparse.truncate(file.MOST_BYTES + 1)
    with pytest.raises(UsageError, match="over the limit of 256 MB"):
        file.load(tmp_path / "given")


@pytest.mark.parametrize(
    "path", ["os.system", "json.codecs.open", "json.decoder.re.compile", "json.loads.__globals__"]
)
def test_a_recording_can_call_nothing_but_the_package_s_own(path):
    assert names.own("json", "json.loads") is json.loads
    with pytest.raises(names.Missing):
        names.own("json", path)


@pytest.mark.slow
def test_a_training_step_that_was_recorded_on_a_gpu_replays_here(cli):
    pytest.importorskip("triton")
    calls = FORMAT_1.with_name("transformer-on-a-gpu.calls")
    done = cli("check", "liger-kernel==0.6.1", "--calls", calls, "--op", "liger_kernel.*", "--cases", 1)
    for aspect in ("forward", "backward"):
        ordinary = done.found(aspect=aspect, input_class="ordinary", kind="numerics", status="same")
        assert len([finding for finding in ordinary if finding["cases"]]) == 4, done.out


@pytest.mark.slow
def test_another_name_for_a_function_s_apply_is_recorded_by_that_name(write, tmp_path):
    functional = "from toy import Square\nsquare = Square.apply\n"
    script = "import torch\nfrom toy.functional import square\nsquare(torch.ones(3))"
    write(tmp_path, {"toy/__init__.py": PACKAGE, "toy/functional.py": functional, "use.py": script})
    assert record(tmp_path, "use.py").returncode == 0
    recording = file.load(tmp_path / "out.calls")
    assert ([call.op for call in recording.calls], recording.unrecorded) == (["toy.functional.square"], [])
