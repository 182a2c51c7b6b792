"""`import p; p.sub.f()` works only while something imports `sub`. Each subpackage of one package is a case."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("submodules")]

LAZY = """
import importlib
def __getattr__(name):
    if name not in {}:
        raise AttributeError(name)
    return importlib.import_module(f"{{__name__}}.{{name}}")
"""
MODULES = {
    "sub.py": "def f(): ...\ndef g(): ...",
    "other.py": "from . import sub\ndef h(): ...",
    "util.py": "def helper(): ...",
    "core.py": "from .util import helper\ndef run(): helper()",
    "_hidden.py": "def f(): ...",
    "deep/__init__.py": "",
    "deep/er.py": "def f(): ...",
}
CASES = {
    "dropped": ("from . import sub", "", ["sub"]),
    "absolute": ("import p.absolute.sub", "", ["sub"]),
    "listed": ("from . import sub\n__all__ = ['sub']", "__all__ = ['sub']", ["sub"]),
    "nested": ("import p.nested.deep.er", "from . import deep", ["deep.er"]),
    "aliased": ("from . import _hidden as shown", "from . import _hidden", ["shown"]),
    "for_types": ("from . import sub", "import typing\nif typing.TYPE_CHECKING:\n    from . import sub", ["sub"]),
    "only_way_to_g": ("from .sub import f", "def f(): ...", ["sub"]),
    "no_longer_lazy": (LAZY.format(["other", "sub"]), LAZY.format(["other"]), ["sub"]),
    "made_lazy": ("from . import other, sub", LAZY.format(["other", "sub"]), []),
    "indirect": ("from . import other, sub", "from . import other", []),
    "private": ("from . import _hidden", "", []),
    "all_exported": ("from .core import run", "def run(): ...", []),
    "own_use": ("from . import util\nutil.helper()", "", []),
    "by_accident": ("from .other import h", "def h(): ...", []),
}  # fmt: skip


@pytest.fixture(scope="module")
def gated(cli, write, tmp_path_factory):
    folder = tmp_path_factory.mktemp("submodules")
    for index, side in enumerate(["old", "new"]):
        write(folder / side / "p", {"__init__.py": ""})
        for name, case in CASES.items():
            write(folder / side / "p" / name, {**MODULES, "__init__.py": case[index]})
    return cli("gate", folder / "old", folder / "new", "--only", "api")


@pytest.mark.parametrize("name", CASES)
def test_a_promised_submodule_must_stay_reachable(gated, name):
    broken = [f["op"] for f in gated.found(status="regressed") if f["op"].startswith(f"p.{name}.")]
    assert broken == [f"p.{name}.{each}" for each in CASES[name][2]]


def test_a_suite_s_own_imports_hide_nothing(cli, write, tmp_path):
    files = {
        "old/p/__init__.py": "from . import sub",
        "new/p/__init__.py": "",
        **{f"{side}/p/sub.py": "def f(x):\n    return x" for side in ("old", "new")},
        "suite.py": """
            from harness import Binding, Op, lookup
            from harness.strategies import alike, shapes
            binding = Binding("p", module="p", imports=["p.sub"])
            same = Op("same", alike(["x"], shapes(rank=1)))
            @binding.op("same")
            def call(x):
                return lambda: lookup("p.sub.f")(x)
        """,
    }
    done = cli("gate", "old", "new", "--suite", "suite.py", "--only", "api", cwd=write(tmp_path, files))
    assert (done.status, [f["op"] for f in done.found(status="regressed")]) == (1, ["p.sub"]), done.err


@pytest.mark.parametrize(
    ("script", "place"),
    [
        ("import torch, p\np.util.twice(torch.ones(2))", "train.py:2"),
        ("import torch, p as q\ndef main():\n    q.util.twice(torch.ones(2))\nmain()", "train.py:3"),
        ("import torch, model\nmodel.run(torch.ones(2))", "model.py:3"),
        ("import torch, p.util\np.util.twice(torch.ones(2))", None),
        ("import torch, p, imports_util\np.util.twice(torch.ones(2))", None),
    ],
)
def test_a_script_that_relies_on_an_unpromised_submodule(cli, write, tmp_path, script, place):
    files = {
        "old/p/__init__.py": "from .core import f",
        "new/p/__init__.py": "from .core import f",
        "old/p/core.py": "from .util import twice\ndef f(x):\n    return twice(x)",
        "new/p/core.py": "def f(x):\n    from .util import twice\n    return twice(x)",
        **{f"{side}/p/util.py": "def twice(x):\n    return x + x" for side in ("old", "new")},
        "model.py": "import p\ndef run(x):\n    return p.util.twice(x)",
        "imports_util.py": "from p.util import twice",
        "train.py": script,
    }
    flags = ["--script", "train.py", "--only", "api,numerics", "--no-causes", "--cases", 1]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    said = [(f["kind"], f["op"], f["summary"]) for f in done.found(status="regressed", place="")]
    assert bool(done.found(status="regressed", aspect="ending")) == bool(place)
    expected = [("api", "p.util.twice", f"now needs `import p.util`, and {place} uses it without that")]
    assert (done.status, said) == ((1, expected) if place else (0, []))
