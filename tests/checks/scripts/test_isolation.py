"""No run of a script sees or destroys what another wrote, or what was there before."""

import os

import pytest

pytestmark = pytest.mark.slow

TWICE = "def twice(x):\n    return x + x\ndef store(x, path):\n    torch.save(x, path)\n"
WRITER = """
    import importlib, inspect, os, pathlib, shutil, sqlite3, subprocess, sys
    folder = pathlib.Path({folder})
    assert sorted(os.listdir(folder / "runs")) == ["first"], "an earlier run's files are here"
    assert (folder / "log").read_text() == "before"
    with open(folder / "log", "a") as log:
        log.write(", and after")
    assert (folder / "log").read_text() == "before, and after"
    os.makedirs(folder / "runs/second/deep")
    torch.save(torch.ones(2), folder / "runs/second/deep/checkpoint.pt")
    torch.save(torch.ones(2), str(folder / "best.pt"))
    assert torch.load(folder / "best.pt").sum() == 2
    assert len([name for _, _, names in os.walk(folder / "runs") for name in names]) == 2
    os.rename(folder / "runs/first", folder / "runs/moved")
    (folder / "runs/moved/notes").write_text("after")
    (folder / "link").write_text("after")
    assert (folder / "target").read_text() == "after"
    shutil.rmtree(folder / "old")
    assert not (folder / "old").exists()
    sqlite3.connect(folder / "metrics.db").execute("create table loss (value)")
    (folder / "generated.py").write_text("WORD = 'after'")
    sys.path.insert(0, str(folder.resolve()))
    importlib.invalidate_caches()
    assert "after" in inspect.getsource(importlib.import_module("generated"))
    subprocess.run(["sh", "-c", "echo after > by_a_shell"], check=True)
    print(toy.twice(torch.randn(64)))
"""
BEFORE = dict.fromkeys(("log", "best.pt", "runs/first/notes", "old/a/b", "target"), "before")


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("where", ["relative", "beside the script", "absolute inside", "outside", "above"])
def test_every_run_starts_from_the_users_files_and_leaves_them(compared, write, tmp_path, where):
    data = tmp_path / ("data" if where in ("outside", "above") else "project/data")
    write(data, BEFORE)
    (data / "link").symlink_to(data / "target")
    before = contents(data)
    folder = {
        "relative": "'data'",
        "beside the script": "pathlib.Path(__file__).resolve().parent, 'data'",
        "above": "'../data'",
    }.get(where, repr(str(data)))
    findings, run = compared(TWICE, {"x + x": "x * 3 - x"}, WRITER.format(folder=folder))
    assert ([finding.status for finding in findings], run.runs) == (["same"], 4), findings
    assert contents(data) == before
    assert not (tmp_path / "project/by_a_shell").exists()


def test_a_call_that_writes_a_file_is_not_made_again(gate, write, tmp_path):
    write(tmp_path / "project", {"best.pt": "before"})
    done = gate(TWICE, {"save(x": "save(x.clone()"}, "toy.store(toy.twice(torch.ones(3)), 'best.pt')")
    assert (done.status, "it writes a file" in done.words) == (0, True), done.out
    assert (tmp_path / "project/best.pt").read_text() == "before"
    assert sorted(os.listdir(tmp_path / "project")) == ["best.pt", "train.py"]
