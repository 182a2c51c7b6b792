"""Saving work must never cost a finding."""

import os
import textwrap
from pathlib import Path

import pytest

from harness.changes.impact import analyse_impact
from harness.targets.release import Release

pytestmark = pytest.mark.slow

PACKAGE = {
    "toy/__init__.py": """
        from .maths import double, halve, third as a_third
        from .tuned import Scaled, quarter, triple
    """,
    "toy/limits.py": """
        import os

        TILE = 64
        LIMIT, OTHER = TILE, 2
        LEVEL = "low"
        os.environ["TOY"] = LEVEL

        def configure():
            return 1

        configure()
    """,
    "toy/maths.py": """
        from math import floor
        from .limits import LIMIT

        def _rarely(x):
            return x * 2.0

        def double(x):
            if x.numel() and x.abs().max() > 10**9:
                return _rarely(x)
            return x + x

        def halve(x):
            "Half."
            return x / 2 if LIMIT else x

        def third(x):
            return x / floor(3.5)
    """,
    "toy/tuned.py": """
        import functools

        def _times(factor, x):
            return factor * x

        triple = functools.partial(_times, 3)
        quarter = lambda x: x / 4

        class Base:
            def run(self, x):
                return x * self.FACTOR

        class Scaled(Base):
            FACTOR = 5
    """,
    "toy/registry.py": """
        TABLE = {}

        def register(function):
            TABLE["only"] = function
            return function

        @register
        def _negated(x):
            return -x

        def _default():
            return 7

        _DEFAULT = _default()
    """,
}
RAN = {
    "double": "toy/maths.py::double",
    "halve": "toy/maths.py::halve",
    "third": "toy/maths.py::third",
    "triple": "toy/tuned.py::_times",
    "quarter": "toy/tuned.py::<lambda>",
    "scaled": "toy/tuned.py::Base.run",
}
SUITE = """
    from harness import Binding, Op, lookup
    from harness.strategies import alike, shapes

    binding = Binding("toy")
    for name, factor in (("double", 2), ("halve", 0.5)):
        globals()[name] = Op(name, alike(["x"], shapes()), lambda x, factor=factor: factor * x, dtypes=["float32"])
        binding.op(name)(lambda x, name=name: lookup("toy." + name)(x))
"""


@pytest.fixture
def edited(write, tmp_path):
    def pair(before, after, files=PACKAGE):
        assert sum(text.count(before) for text in files.values()) == 1
        new = {name: textwrap.dedent(text).replace(before, after) for name, text in files.items()}
        write(tmp_path, {"suite.py": SUITE})
        return write(tmp_path / "old", files), write(tmp_path / "new", new)

    return pair


@pytest.mark.parametrize(
    ("before", "after", "reached"),
    [
        ('"Half."', '"One half."  # Exactly.', set()),
        ("x * 2.0", "x * 2.1", {"double"}),
        ("TILE = 64", "TILE = 0", {"halve"}),
        ('"low"', '"high"', None),
        ("from math import floor", "from math import ceil as floor", {"third"}),
        ("_times, 3", "_times, 4", {"triple", "quarter"}),
        ("factor * x", "x * factor", {"triple", "quarter"}),  # A lambda is known only by its file.
        ("from .limits import LIMIT", "from .limits import OTHER as LIMIT", {"halve"}),
        ("from .maths import", "from . import limits\nfrom .maths import", set()),
        ("from math import floor", "from math import floor\n__all__ = ['third']", None),
        ("return -x", "return x", None),  # It is in a registry.
        ("return 7", "return 8", set()),  # It runs at import, for a constant that nothing uses.
        ("FACTOR = 5", "FACTOR = 6", {"scaled", "quarter"}),
        ("return 1", "return 2", None),
        ("import functools", "import functools, torch\ntorch.set_default_dtype(torch.half)", None),
        ("import functools", "from functools import *", None),
        ("def third", "df third", None),
    ],
)
def test_what_an_edit_can_reach(edited, before, after, reached):
    found = analyse_impact(*(Release("toy", "", "1", root, "toy") for root in edited(before, after)))
    touched = found and {op for op, function in RAN.items() if not found.misses([function])}
    assert touched == reached


REGISTRIES = {
    "a hook in its base": "class Base:\n    def __init_subclass__(cls):\n        TABLE['f'] = cls.run\n",
    "an inherited metaclass": "class Root(metaclass=Meta): ...\nclass Base(Root): ...\n",
    "another library's base": "from elsewhere import Base\n",
    "a list of subclasses": "class Base: ...\nTABLE = {'f': each.run for each in Base.__subclasses__()}\n",
}
REGISTERING = {
    "a decorator that returns what it stores": "@keep\ndef faster(x): ...\n",
    "a decorator that hands it on": "@register\ndef faster(x): ...\n",
    "a class body": "class Faster:\n    TABLE['f'] = abs\n",
    "an import": "import toy_plugin\n",
}
DISPATCH = """
TABLE = {}
def keep(function):
    return TABLE.setdefault("f", function)
def register(function):
    return keep(function)
def f(x):
    return TABLE["f"](x)
"""


@pytest.mark.parametrize(
    ("base", "added"),
    [
        *((each, "class Faster(Base):\n    run = abs\n") for each in REGISTRIES.values()),
        *(("", each) for each in REGISTERING.values()),
    ],
    ids=[*REGISTRIES, *REGISTERING],
)
def test_new_code_that_registers_itself_can_reach_anything(edited, base, added):
    roots = edited("# End.", added, {"toy/__init__.py": DISPATCH + base + "# End."})
    assert analyse_impact(*(Release("toy", "", "1", root, "toy") for root in roots)) is None


def test_a_new_layer_reaches_nothing(edited):
    roots = edited("# End.", "class Faster(torch.nn.Module): ...", {"toy/__init__.py": DISPATCH + "# End."})
    assert analyse_impact(*(Release("toy", "", "1", root, "toy") for root in roots)).misses(
        ["toy/__init__.py::f"]
    )


def test_a_changed_data_file_can_reach_anything(edited):
    roots = edited("48", "32", PACKAGE | {"toy/tiles.json": "48"})
    assert analyse_impact(*(Release("toy", "", "1", root, "toy") for root in roots)) is None


def test_only_the_op_that_changed_gets_the_whole_search(cli, edited, tmp_path):
    arguments = ["gate", *edited("x / 2", "x / 2.1"), "--suite", tmp_path / "suite.py", "--no-causes"]
    short, full = cli(*arguments), cli(*arguments, "--full")
    assert (short.report["unchanged"], full.report["unchanged"]) == (["double"], [])
    assert "UNAFFECTED double: the change cannot reach this" in short.words
    assert short.found(op="halve") == full.found(op="halve")
    assert short.classes(op="double") == full.classes(op="double") - {
        "equal sizes pulled apart",
        "other sizes",
        "several classes mixed",
        "sizes at a threshold",
    }


def test_a_change_that_the_source_hides_ends_the_short_pass(cli, edited, tmp_path):
    hidden = "x + x if x.is_contiguous() else x * globals()['FAC' + 'TOR']"
    files = {"toy/__init__.py": f"FACTOR = 2\ndef double(x):\n    return {hidden}\n"}
    done = cli("gate", *edited("= 2", "= 3", files), "--suite", tmp_path / "suite.py", "--op", "double")
    assert (done.status, done.report["unchanged"]) == (1, [])
    assert "input sliced" in done.classes(status="regressed")


def test_the_old_side_s_outcomes_are_reused_only_while_they_hold(cli, edited, tmp_path, monkeypatch):
    files = {"toy/__init__.py": "import os\ndef double(x):\n    return x * float(os.environ['FACTOR']) + 0\n"}
    arguments = ["compare", *edited("+ 0", "- 0", files), "--suite", tmp_path / "suite.py", "--op", "double"]
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FACTOR", "2")
    first, second = cli(*arguments), cli(*arguments)
    assert first.report["run"]["reused"] == 0 < second.report["run"]["reused"]
    assert first.found() == second.found()

    for kept in list(Path(os.environ["HARNESS_CACHE"]).glob("outcomes/*/*"))[::2]:
        kept.write_bytes(kept.read_bytes()[:-1])
    assert cli(*arguments).found() == first.found()

    monkeypatch.setenv("FACTOR", "3")
    changed = cli(*arguments)
    assert (changed.report["run"]["reused"], changed.found(status="regressed")) == (0, [])
    assert changed.found(status="pre-existing")
