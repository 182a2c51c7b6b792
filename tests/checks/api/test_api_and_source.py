import pytest

from harness.changes.files import MAX_PARSED_BYTES, MAX_SYNTAX_DEPTH, diff_source
from harness.checks.api.diff import diff_api
from harness.checks.api.surface import read_surface
from harness.explain.hunks import HunkDiff
from harness.targets.release import Release


@pytest.fixture
def releases(write, tmp_path):
    def make(*sides):
        sides = [side if isinstance(side, dict) else {"__init__.py": side} for side in sides]
        return [
            Release("p", "", "", write(tmp_path / str(n) / "p", side).parent, "p")
            for n, side in enumerate(sides)
        ]

    return make


EXPORTS = {"__init__.py": "from .a import f", "a.py": "def f(x): return g(x)\ndef g(x): ..."}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("def f(a): ...", "def f(a): return 1", []),
        ("def f(a): ...", "", ["regressed p.f was removed"]),
        ("", "def f(a): ...\ndef _g(): ...", ["changed p.f was added"]),
        ("def f(a): ...", "def f(a, b=1): ...", ["changed p.f changed: `b` is new"]),
        ("def f(a): ...", "def f(a, b): ...", ["regressed p.f changed: `b` is new and required"]),
        ("def f(a, b): ...", "def f(b, a): ...", ["regressed p.f changed: `a` moved, `b` moved"]),
        ("def f(a=1): ...", "def f(a=2): ...", ["changed p.f changed: `a` now defaults to 2 (before: 1)"]),
        ("def f(a): ...", "def f(*, a): ...", ["regressed p.f changed: `a` is now keyword-only"]),
        ("def f(a, /): ...", "def f(b, /): ...", []),
        ("class C:\n def m(s): ...", "", ["regressed p.C was removed"]),
        ("class C:\n def m(s): ...", "class _B:\n def m(s): ...\nclass C(_B): ...", []),
        ("from os import path", "", []),
        (EXPORTS, {"__init__.py": "from .a import *", "a.py": "def f(x): return _g(x)"}, ["changed p.a.g was removed (not exported)"]),
        (EXPORTS, EXPORTS | {"__init__.py": ""}, ["regressed p.f was removed"]),
        (EXPORTS | {"__init__.py": "class ops:\n from .a import f"}, EXPORTS | {"__init__.py": "class ops: ..."}, ["regressed p.ops.f was removed"]),
    ],
)  # fmt: skip
def test_api(releases, old, new, expected):
    findings = diff_api(*map(read_surface, releases(old, new)))
    assert [f"{f.status} {f.op} {f.summary}" for f in findings] == expected


@pytest.mark.parametrize(
    ("old", "new", "symbols", "noise"),
    [
        ("__version__ = '1'", "__version__ = '2'", [], "version bump"),
        ("def f():\n 'Old.'\n return 1", "def f():  # New.\r\n    return (1)", [], "comments and formatting"),
        ("__version__ = '1'\nBLOCK = 1", "__version__ = '2'\nBLOCK = 2", ["<module>"], ""),
        (
            "class C:\n def m(s): 1 + 1\n def n(s): ...",
            "class C:\n def m(s): 1 + 2\n def n(s): ...",
            ["C.m"],
            "",
        ),
        ("def f(): ...", "def f(:", [], ""),
    ],
)
def test_source(releases, old, new, symbols, noise):
    (change,) = diff_source(*releases(old, new)).files
    assert (change.symbols, change.noise) == (symbols, noise)


@pytest.mark.parametrize(
    "text",
    [
        "#" * (MAX_PARSED_BYTES + 1),
        "x = 1" + " + 1" * MAX_SYNTAX_DEPTH,
        "x = " + "-" * 100_000 + "1",
        "def f(:",
        "\0",
    ],
    ids=["large", "deep", "too deep for Python", "invalid", "binary"],
)
def test_a_module_that_cannot_be_read_is_changed_and_its_names_are_not_checked(releases, text):
    old, new = releases("def f(): ...", text)
    assert [(change.change, change.noise) for change in diff_source(old, new).files] == [("changed", "")]
    assert [(f.status, f.op) for f in diff_api(read_surface(old), read_surface(new))] == [
        ("not-checked", "p")
    ]


def test_what_is_just_within_the_limits_is_read(releases):
    deep, huge = "1" + " + 1" * (MAX_SYNTAX_DEPTH - 10), "0x" + "f" * 5000
    old, new = releases("def f(a=1, b=1): ...", f"def f(a={deep}, b={huge}): ...")
    assert diff_source(old, new).files[0].symbols == ["f"]
    assert [f.status for f in diff_api(read_surface(old), read_surface(new))] == ["changed"]


def test_modules_that_all_import_each_other_are_read_once(releases):
    stars = "".join(f"from .m{n} import *\n" for n in range(20))
    old = {"__init__.py": stars} | {f"m{n}.py": f"{stars}def f{n}(): ..." for n in range(20)}
    findings = diff_api(*map(read_surface, releases(old, old | {"m7.py": stars})))
    assert [f"{f.status} {f.op}" for f in findings] == ["regressed p.f7"]


def test_requirements(tmp_path):
    old = Release("p", "", "", tmp_path, "p", requires=("torch", "numpy", "pytest; extra == 'test'"))
    new = Release("p", "", "", tmp_path, "p", requires=("torch>=2.8",), requires_python=">=3.12")
    expected = [
        "Python >=3.12 (before: any)",
        "no longer needs numpy",
        "now needs torch>=2.8 (before: torch)",
    ]
    assert diff_source(old, new).requirements == expected


def test_edits_on_both_sides_of_a_blank_line_are_two_hunks_in_a_long_file(releases, tmp_path):
    lines = "".join(f"v{n} = {n}\n\n" for n in range(200))
    first = lines.replace("v7 = 7", "v7 = 0")
    diff = HunkDiff(*releases(lines, first.replace("v8 = 8", "v8 = 0")))
    hunks = diff.hunks(diff.files)
    assert [hunk.cause(proven=True).line for hunk in hunks] == [15, 17]
    assert (diff.undone(hunks[1:], tmp_path / "undone").root / "p/__init__.py").read_text() == first


def test_a_block_that_stands_twice_is_not_matched_with_its_twin(releases):
    block = [f"v{n} = {n}" for n in range(9)]
    old = ["a = 1", *block, "b = 2", "c = 3", "d = 4", *block, "e = 5"]
    edited = (0, 5, 10, 12, 22)
    new = [f"{line} + 0" if at in edited else line for at, line in enumerate(old)]
    diff = HunkDiff(*releases("\n".join(old), "\n".join(new)))
    hunks = diff.hunks(diff.files)
    assert [(hunk.start, len(hunk.old), len(hunk.new)) for hunk in hunks] == [(at, 1, 1) for at in edited]


def test_a_diff_past_the_limit_has_larger_hunks_that_still_undo_it(releases, tmp_path, monkeypatch):
    old = "".join(f"v{n} = {n}\n" for n in range(300))
    pair = releases(old, old.replace("0\n", "0\nw = 1\n"))
    assert len(HunkDiff(*pair).hunks(["p/__init__.py"])) == 30
    monkeypatch.setattr("harness.explain.hunks.MOST_MATCHING_STEPS", 1000)
    diff = HunkDiff(*pair)
    assert 1 < len(hunks := diff.hunks(diff.files)) < 30
    assert (diff.undone(hunks, tmp_path / "undone").root / "p/__init__.py").read_text() == old


def test_a_hunk_in_a_function_under_a_condition_is_named_for_that_function(releases):
    text = "try:\n    import triton\n    if triton:\n        def kernel():\n            return {}\nexcept ImportError: ..."
    diff = HunkDiff(*releases(text.format(1), text.format(2)))
    assert [hunk.symbol for hunk in diff.hunks(diff.files)] == ["kernel"]
