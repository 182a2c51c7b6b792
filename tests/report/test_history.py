"""The history of a range of real commits, and of real releases."""

import re
import shutil
import xml.etree.ElementTree as xml

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("history")]

SUITE = """
    from harness import Binding, Op, lookup
    from harness.strategies import alike, shapes

    binding = Binding("toy")
    for name, factor in (("double", 2), ("halve", 0.5)):
        globals()[name] = Op(name, alike(["x"], shapes()), lambda x, factor=factor: factor * x, dtypes=["float32"])
        binding.op(name)(lambda x, name=name: lookup("toy." + name)(x))
"""
DOUBLE, HALVE = "def double(x):\n    return x + x\n", "def halve(x):\n    return x / 2\n"
STRIDED = DOUBLE.replace("x + x", "x + x if x.is_contiguous() else 3 * x")
COMMITS = [
    DOUBLE,
    STRIDED,
    "import no_such_module",
    STRIDED + HALVE,
    DOUBLE + HALVE,
    DOUBLE + HALVE.replace("2", "3"),
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory, write, git):
    folder = write(tmp_path_factory.mktemp("history"), {"suite.py": SUITE, ".gitignore": "reports"})
    git(folder, "init")
    for number, source in enumerate(COMMITS):
        write(folder, {"toy/__init__.py": source})
        git(folder, "add", ".")
        git(folder, "commit", "-m", f"Commit {number}")
    return folder, [commit[:10] for commit in git(folder, "rev-list", "--reverse", "HEAD").split()]


@pytest.fixture(scope="module")
def history(cli, repository):
    flags = ["--package", "toy", "--suite", "suite.py", "--cases", 1, "--only", "numerics"]
    return lambda *more: cli("history", "git:HEAD~5", "git:HEAD", *flags, *more, cwd=repository[0])


@pytest.fixture(scope="module")
def whole(history):
    return history("--all")


def test_each_bug_s_coming_and_going_is_shown(whole, repository):
    _, names = repository
    assert whole.status == 0
    assert "\ndouble . X ? x o .\nhalve      ? . . X\n" in whole.out
    assert f"{names[1]}, gone in {names[4]}: forward, with input" in whole.words
    assert f"from {names[5]}: forward, on ordinary inputs" in whole.words
    assert f"{names[2]} was skipped: " in whole.words
    assert f"The newest release that is clean for every op that it has is {names[4]}." in whole.words


def test_finished_comparisons_are_not_made_again(whole, history, repository):
    folder, names = repository
    saved = sorted((folder / "reports/toy/history").glob("*/report.json"))
    shutil.rmtree(saved.pop().parent)
    before = [path.stat().st_mtime_ns for path in saved]
    done = history("--op", "double")
    assert (len(saved), [path.stat().st_mtime_ns for path in saved]) == (3, before)
    assert f"The newest release that is clean for double is {names[5]}." in done.words


def test_merged_shards_tell_the_same_history(whole, history, cli, tmp_path):
    for shard in (1, 2):
        assert history("--shard", f"{shard}/2", "--out", tmp_path / str(shard)).status == 0
    partial, merged = cli("merge", tmp_path / "2"), cli("merge", tmp_path / "1", tmp_path / "2")
    assert (partial.status, "Incomplete: " in partial.out, "newest" in partial.out) == (3, True, False)
    assert (merged.status, whole.out.startswith(cli("report", "--all", merged.folder).out)) == (0, True)
    chart = xml.parse(merged.folder / "history.svg").getroot()
    assert [cell.get("class") for cell in chart.iterfind("{*}g/{*}rect")][:6] == [
        "checked", "came", "not-checked", "wrong", "went", "checked",
    ]  # fmt: skip


def test_saved_work_shows_in_the_release_that_saved_it(cli):
    pytest.importorskip("triton")
    done = cli("history", "1.10.1", "1.10.2", "--op", "split", "--cases", 1, "--device", "cpu")
    assert "\nsplit . .-\n" in done.out
    assert re.search(r"bytes moved -\d+% in 1.10.2", done.words)
