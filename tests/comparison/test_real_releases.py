"""The main job, on the real releases."""

import subprocess
import sys

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("blksprs")]


def ops(*names):
    return [flag for name in names for flag in ("--op", name)]


@pytest.fixture(scope="module")
def patch(cli):
    return cli(
        "compare", "1.10.1", "1.10.2", "--cases", 1, *ops("repeat*", "split", "merge", "transpose", "stride")
    )


@pytest.mark.parametrize("op", ["repeat", "repeat_interleave"])
def test_a_new_gradient_bug_does_not_hide_behind_an_old_one(patch, op):
    where = {"op": op, "aspect": "backward", "kind": "numerics"}
    (transposed,) = patch.found(**where, input_class="gradient transposed")
    assert transposed["status"] == "regressed"
    assert "[1, 16, 16], layout=[[[1]]], block=16" in transposed["case_text"]
    assert {(c["file"], c["symbol"], c["proven"]) for c in transposed["cause"]} == {
        ("blksprs/utils/tools.py", "stride", True)
    }
    assert "gradient expanded" in patch.classes(**where, status="pre-existing") - patch.classes(
        **where, status="regressed"
    )
    assert "gradient expanded" in patch.classes(op=op, kind="memory", status="regressed")


def test_only_what_broke_is_reported(patch):
    assert (patch.status, patch.report["verdict"]) == (0, "regressed")
    assert {f["op"] for f in patch.found(status="regressed")} == {"repeat", "repeat_interleave", "stride"}
    forward = [f for f in patch.found(kind="numerics", aspect="forward") if f["op"] != "stride"]
    assert {f["status"] for f in forward} == {"same"}
    assert patch.classes(op="stride", status="regressed") >= {
        "input transposed",
        "input sliced",
        "rank 1",
        "rank 4",
    }


def test_saved_work_is_credited_with_its_cause_and_its_caveat(patch):
    saved = {f["op"]: f for f in patch.found(status="improved", aspect="forward") if f["op"] != "stride"}
    assert set(saved) == {"repeat", "repeat_interleave", "split", "merge"}
    assert [cause["symbol"] for cause in saved["split"]["cause"]] == ["flow_forward"]
    assert (saved["repeat"]["warning"], saved["split"]["warning"]) == ("its results regressed", "")


def test_the_source_diff_sets_packaging_apart(patch):
    real = {f["path"]: f["symbols"] for f in patch.report["source"]["files"] if not f["noise"]}
    assert real == {"blksprs/ops/flow.py": ["flow_forward"], "blksprs/utils/tools.py": ["<module>", "stride"]}


def test_the_report_names_no_path_of_this_machine(patch):
    assert str(patch.folder.parent) not in (patch.folder / "report.json").read_text()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("numerics.repeat.backward.gradient-transposed", "AssertionError"),
        ("memory.repeat.backward.gradient-expanded.reads-out-of-bounds", "reads out of bounds"),
    ],
)
def test_a_reproducer_fails_on_the_bad_release_and_passes_on_the_good_one(patch, name, words):
    script = patch.folder / patch.found(id=name)[0]["reproducer"]
    assert "harness" not in script.read_text() and len(script.read_text().splitlines()) < 50
    runs = []
    for version in ("1.10.1", "1.10.2"):
        command = [sys.executable, "-m", "harness", "run", "--target", f"blksprs=={version}", script]
        runs.append(subprocess.run(command, capture_output=True, text=True))
    good, bad = runs
    assert (bad.returncode, words in bad.stderr) == (1, True), bad.stderr
    # With an expanded gradient the good release has an old bug of its own, which `harness run` reports too.
    assert (good.stdout, words in good.stderr) == ("passed\n", False), good.stderr


def test_a_finding_replays_on_another_target(cli, patch):
    replay = ["replay", "numerics.repeat.backward.gradient-transposed", "--report", patch.folder]
    assert [cli(*replay, target).status for target in ("1.10.2", "impl")] == [1, 0]


def test_a_release_against_itself_is_clean_without_a_network(cli, patch):
    done = cli("gate", "1.10.2", "v1.10.2.0", "--offline", "--cases", 1, "--op", "repeat_interleave")
    assert (done.status, done.found(status="regressed")) == (0, [])
    assert done.found(status="pre-existing")


def test_going_back_fails_the_gate_by_the_counts(cli):
    done = cli("gate", "1.10.2", "1.10.1", "--only", "performance", "--op", "split")
    assert done.status == 1
    assert {f["measurement"]["metric"] for f in done.found(status="regressed")} & {
        "bytes_stored",
        "device_time",
    }


def test_api_breaks_are_named_by_the_paths_that_users_import(cli):
    done = cli("compare", "1.9.3", "1.10", "1.11", "2.0", "--only", "api", "--all")
    assert "API BREAK blksprs.ops.split changed" in done.words
    assert "blksprs.utils.disable_validation was removed" in done.words
    assert len(list(done.folder.glob("*/report.json"))) == 3


@pytest.mark.parametrize(
    ("arguments", "status", "advice"),
    [
        (["1.10.3", "1.10.2"], 3, "Nearest: 1.10.1, 1.10.2, 1.11, 2.0"),
        (["1.10.1", "1.10.2", "--op", "repaet"], 2, "Did you mean repeat?\nKnown ops: "),
        (["1.10.1", "1.10.2", "--only", "speed"], 2, "is not one of source, api"),
        (["1.10.1", "nonsense"], 2, "A target is a version"),
        (["1.2.1", "impl", "--only", "api"], 3, ""),
        (["1.2.1", "1.3", "--op", "flash_attention"], 3, ""),
    ],
)
def test_a_question_without_an_answer_gets_a_way_out(cli, arguments, status, advice):
    done = cli("compare", *arguments)
    assert done.status == status
    assert advice in done.err if advice else "nothing could be checked" in done.words
