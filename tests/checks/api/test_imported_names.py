"""The API as importing shows it. Each module of one package is a case: old source, new source, findings."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("api")]

LAZY = """
import importlib
_TABLE = {table}
def __getattr__(name):
    if name not in _TABLE:
        raise AttributeError(name)
    return getattr(importlib.import_module(_TABLE[name]), name)
"""
COMPUTED = "def f(): ...\ndef g(): ...\n__all__ = [name for name in dir() if name in {!r}]"
TRIED = "try:\n    from p.{} import tried\nexcept ImportError:\n    {}"
PARTIAL = "import functools\ndef _f(x, scale, shift=0): ...\nf = functools.partial(_f, {})"
TUPLE = "from typing import NamedTuple\nclass T(NamedTuple):\n    {}a: int = 0"
GENERIC = "from typing import Generic, TypeVar\nclass _B(Generic[TypeVar('T')]):\n    def m(self, x): ...\nclass C(_B[int]): ..."
HIDING = "def _hide(f):\n    return lambda *args, **kwargs: f(*args, **kwargs)\n@_hide\ndef f({}): ..."
MODULE = "import torch\nclass M(torch.nn.Module):\n    def forward(self, x): ...\n"
OPTIONAL = "import sys\n__all__ = []\nif 'absent' in sys.modules:\n    def f({}): ...\n    __all__ += ['f']"
CASES = {
    "lazy": (LAZY.format(table={"a": "p._own", "b": "p._own"}), LAZY.format(table={"a": "p._own"}), ["regressed b was removed"]),
    "lazy_and_broken": (LAZY.format(table={"c": "p._own"}), LAZY.format(table={"c": "p._gone"}), ["regressed c now raises"]),
    "made_lazy": ("from p._own import a", "from p import _own\ndef __getattr__(name): return getattr(_own, name)", []),
    "computed": (COMPUTED.format("fg"), COMPUTED.format("f"), ["regressed g is no longer in `__all__`"]),
    "tried": (TRIED.format("_own", "pass"), TRIED.format("_gone", "pass"), ["regressed tried was removed"]),
    "tried_or_none": (TRIED.format("_own", "tried = None"), TRIED.format("_gone", "tried = None"), ["regressed tried can no longer be called"]),
    "foreign": ("from math import pi, sqrt\n__all__ = ['pi', 'sqrt']", "from math import pi\n__all__ = ['pi']", ["regressed sqrt was removed"]),
    "merely_imported": ("import os\nfrom math import *\nfrom typing import Any, TYPE_CHECKING", "", []),
    "partial": (PARTIAL.format("1"), PARTIAL.format("1, 2"), ["regressed f changed: `scale` was removed"]),
    "named_tuple": (TUPLE.format(""), TUPLE.format("z: int = 0\n    "), ["regressed T changed: `a` moved", "changed T.z was added"]),
    "through_globals": ("def f(x): ...", "def _f(x): ...\nglobals()['f'] = _f", []),
    "generic": ("class C:\n    def m(self, x): ...", GENERIC, []),
    "inherited": (MODULE + "    def extra_repr(self): ...", MODULE, []),
    "decorated": (HIDING.format("x, y"), HIDING.format("x"), ["regressed f changed: `y` was removed"]),
    "raises": ("def f(): ...", "def f(): ...\n1 / 0", ["regressed no longer imports: p/raises/__init__.py:2: ZeroDivisionError"]),
    "crashes": ("def f(): ...", "def f(): ...\nimport os; os._exit(9)", ["regressed no longer imports: the process exited"]),
    "never_imported": ("import absent\ndef f(): ...\ndef g(): ...", "import absent\ndef f(): ...", ["regressed g was removed"]),
    "optional": (OPTIONAL.format("x, y"), OPTIONAL.format("y, x"), ["regressed f changed: `x` moved"]),
    "script": ("open('litter', 'w')", "open('litter', 'w')", []),
}  # fmt: skip


@pytest.fixture(scope="module")
def gated(cli, write, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    for index, side in enumerate(["old", "new"]):
        files = {f"{name}/__init__.py": case[index] for name, case in CASES.items()}
        own = "def a(): ...\ndef b(): ...\ndef c(): ...\ndef tried(): ..."
        write(folder / side / "p", {**files, "__init__.py": "", "_own.py": own})
    return cli("gate", folder / "old", folder / "new")


@pytest.mark.parametrize("name", CASES)
def test_what_a_user_would_meet(gated, name):
    found = [f for f in gated.found(kind="api") if f"{f['op']}.".startswith(f"p.{name}.")]
    said = [" ".join(filter(None, [f["status"], f["op"][len(name) + 3 :], f["summary"]])) for f in found]
    expected = CASES[name][2]
    assert [text[: len(start)] for text, start in zip(said, expected, strict=True)] == expected, said


def test_an_import_leaves_nothing_in_the_user_s_folder(gated):
    assert (gated.status, list(gated.folder.glob("litter"))) == (1, [])


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("", "x = 1\nraise ValueError('no')", 1, "does not import: p/__init__.py:2: ValueError: no"),
        ("", "\n\ndef f(:", 1, "does not import: p/__init__.py:3: SyntaxError"),
        ("import absent", "import absent\nx = 1", 0, "The API was read from source."),
    ],
)
def test_a_release_that_does_not_import_with_no_suite(cli, write, tmp_path, old, new, status, words):
    write(tmp_path, {"old/p/__init__.py": old, "new/p/__init__.py": new})
    done = cli("gate", tmp_path / "old", tmp_path / "new")
    assert (done.status, words in done.words) == (status, True), done.out
