"""Scripts that fail, names that are gone, and a project's own tests."""

import pytest

FLAGS = ["--only", "numerics", "--no-causes", "--cases", 1]
OLD = "def double(x, exact=False):\n    return x + x\ndef triple(x):\n    return 3 * x\nLIMIT = 4\n"


@pytest.fixture
def gate(cli, write, tmp_path):
    def run(new, files, *flags):
        write(tmp_path, {"old/toy/__init__.py": OLD, "new/toy/__init__.py": new, **files})
        return cli("gate", "old", "new", *FLAGS, *flags, cwd=tmp_path)

    return run


@pytest.mark.slow
def test_a_name_or_an_argument_that_is_gone_says_where_it_is_used(gate):
    script = """
        import torch, toy
        from toy import LIMIT
        try:
            from toy import optional
        except ImportError:
            pass
        toy.double(torch.randn(3), exact=True)
        toy.triple(torch.randn(3))
    """
    done = gate("def double(x):\n    return x + x\n", {"train.py": script}, "--script", "train.py")
    assert {f["op"]: f["summary"].rpartition(", and ")[2] for f in done.found(kind="api")} == {
        "toy.LIMIT": "train.py:3 uses it",
        "toy.double": "train.py:8 calls it",
        "toy.triple": "train.py:9 calls it",
    }
    (ending,) = done.found(kind="numerics", status="regressed")
    assert (done.status, ending["place"]) == (1, "train.py:3")
    assert ending["summary"].endswith("cannot import name 'LIMIT' from 'toy' (toy/__init__.py)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "words"),
    [("1 / 0", "it raised ZeroDivisionError at train.py:3"), ("os.abort()", "ended by SIGABRT")],
)
def test_a_script_that_fails_halfway_keeps_its_calls(gate, ending, words):
    script = f"import os, torch, toy\ntoy.double(torch.randn(3))\n{ending}\ntoy.triple(torch.randn(3))"
    done = gate(OLD, {"train.py": script}, "--script", "train.py")
    assert (done.status, done.report["run"]["ops"]) == (3, ["toy.double"])
    assert words in done.words and "not known to be safe for train.py" in done.words


@pytest.mark.slow
def test_a_script_that_never_calls_the_package_is_no_pass(gate):
    done = gate(OLD, {"train.py": "import toy"}, "--script", "train.py")
    assert (done.status, "No call into toy was recorded" in done.words) == (3, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--script", "missing.py"], "There is no script missing.py"),
        (["--pytest", "missing/::test_a"], "does not exist"),
        (["-k", "fast"], "Say which tests"),
        (["--calls", "missing.calls"], "Cannot read missing.calls"),
    ],
)
def test_a_program_that_is_not_there_is_refused(gate, flags, words):
    done = gate(OLD, {}, *flags)
    assert (done.status, words in done.err) == (2, True), done.err


TESTS = """
    import pytest, torch, toy

    def test_loosely():
        assert toy.double(torch.randn(4, 8, device="cuda")).shape == (4, 8)

    @pytest.mark.parametrize("size", [3, 4])
    def test_triple(size):
        assert toy.triple(torch.ones(size)).sum() == 3 * size

    def test_quantised():
        torch.quantize_per_tensor(torch.ones(2, device="cuda"), 1.0, 0, torch.qint8)

    def test_library():
        import a_library_that_is_not_installed

    def test_wrong():
        assert toy.LIMIT == 5
"""


@pytest.mark.slow
def test_init_gates_on_tests_whose_calls_show_what_their_assertions_miss(cli, git, write, tmp_path):
    pytest.importorskip("triton")
    module = (
        "class Layer:\n    def __call__(self, x):\n        return x + x\ndouble = Layer()\n"
        + OLD.partition("x + x\n")[2]
    )
    write(
        tmp_path,
        {
            "toy/__init__.py": module,
            "tests/test_toy.py": TESTS,
            "examples/__init__.py": "",
            ".gitignore": "reports/",
        },
    )
    assert "gates on tests" in cli("init", cwd=tmp_path).out
    for step in (["init"], ["add", "."], ["commit", "-m", "a"]):
        git(tmp_path, *step)
    edited_tests = TESTS + "    def helper(): ...\n"  # So that all of them run.
    write(
        tmp_path,
        {"toy/__init__.py": module.replace("x + x", "x + x.flip(0)"), "tests/test_toy.py": edited_tests},
    )
    done = cli("gate", "git:HEAD", ".", "--only", "numerics", "--cases", 1, cwd=tmp_path)
    statuses = {f["op"].rpartition("::test_")[2]: f["status"] for f in done.found(aspect="test")}
    assert statuses == {
        "loosely": "same",
        "triple[3]": "same",
        "triple[4]": "same",
        "quantised": "not-checked",
        "library": "not-checked",
        "wrong": "pre-existing",
    }
    assert "could not run here: it needs the module a_library_that_is_not_installed" in done.words
    assert (done.status, ", Layer.__call__ - " in done.words) == (1, True), done.out
    assert git(tmp_path, "status", "--porcelain") == " M tests/test_toy.py\n M toy/__init__.py\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [["tests/test_toy.py::test_triple[4]"], ["tests -k 'triple and 4'"], ["tests", "-k", "triple and 4"]],
)
def test_tests_are_chosen_as_in_pytest(gate, selection):
    done = gate(OLD.replace("3 * x", "x * 3"), {"tests/test_toy.py": TESTS}, "--pytest", *selection)
    assert (done.status, [f["op"].rpartition("::")[2] for f in done.found(aspect="test")]) == (
        0,
        ["test_triple[4]"],
    )


@pytest.mark.parametrize(("content", "found"), [("def test_a(): ...", True), ("print('a demo')", False)])
def test_init_takes_a_single_module_and_its_one_file_of_tests(cli, write, tmp_path, content, found):
    write(tmp_path, {"layers.py": "WIDTH = 1", "benchmark.py": "", "test.py": content})
    assert "--package NAME" in cli("init", cwd=tmp_path).err
    assert ("gates on test.py" in cli("init", "--package", "layers", cwd=tmp_path).out) == found
