"""Edits that stay local, and their neighbours that must not."""

import pytest

from harness.changes.impact import analyse_impact
from harness.targets.release import Release

INIT = "toy/__init__.py"
FILES = {
    INIT: "from .a import a\nfrom .b import b\n__all__ = ['a', 'b']\n",
    "toy/util.py": "def helper(x):\n    return x\n",
    "toy/a.py": "from .util import helper\ndef a(x):\n    return helper(x) + 1\n",
    "toy/b.py": "def b(x):\n    return x + 2\n",
    "pyproject.toml": "",
}
NEW_OP = "import logging, torch\nfrom .util import helper\nlog = logging.getLogger(__name__)\ndef c(x):\n    return helper(x)\n"
EXPORTED = FILES[INIT].replace("__all__ = [", "from .c import c\n__all__ = ['c', ")
TUNED = "import triton\ndef configs():\n    found = []\n    found.append(1)\n    return found\n@triton.autotune(configs())\ndef a(x): ...\n"
OPERATOR = """
import torch
@torch.library.custom_op("toy::scaled")
def _scaled(x):
    return x * 1
def _backward(ctx, gradient):
    return gradient * 5
_scaled.register_autograd(_backward)
def a(x):
    return torch.ops.toy.scaled(x)
"""
STATE = "TABLE = {}\ndef a(x):\n    TABLE['k'] = 1\n"
SUBCLASS = "from elsewhere import Base\nclass Mine(Base):\n    def run(self):\n        return 1\n"
CASES = {
    "a new module": ({}, {"toy/c.py": NEW_OP}, ""),
    "a new module that is exported": ({}, {"toy/c.py": NEW_OP, INIT: EXPORTED}, ""),
    "a new module with an effect": ({}, {"toy/c.py": "import torch\ntorch.manual_seed(1)\n"}, None),
    "a version that the build wrote": ({"toy/_version.py": "version = '1'\n", "toy/b.py": "import torch\ndef b(x):\n    return torch.version\n"}, {"toy/_version.py": ("1", "2")}, ""),
    "a module that is gone": ({"toy/c.py": NEW_OP}, {"toy/c.py": None}, ""),
    "the configuration": ({}, {"pyproject.toml": "[tool.ruff]", "toy/b.py": ("2", "3")}, "b"),
    "a file that the code names": ({"toy/b.py": "def b(x):\n    return open('sizes.txt')\n"}, {"sizes.txt": "1"}, None),
    "a test inside the package": ({}, {"toy/tests/test_a.py": "import pytest\npytest.importorskip('x')\n"}, ""),
    "a large package": ({f"toy/big{n}.py": "# " + "x" * 2**20 for n in range(9)}, {"toy/b.py": ("2", "3")}, "b"),
    "an export that leads elsewhere": ({}, {INIT: ("from .b import b", "from .a import a as b")}, "ab"),
    "a newly imported module with an effect": ({"toy/c.py": "print(1)\n"}, {INIT: "from . import c\n" + FILES[INIT]}, None),
    "the configurations of an autotuner": ({"toy/a.py": TUNED}, {"toy/a.py": ("(1)", "(2)")}, "a"),
    "a custom operator": ({"toy/a.py": OPERATOR}, {"toy/a.py": ("* 1", "* 2")}, "a"),
    "its backward pass": ({"toy/a.py": OPERATOR}, {"toy/a.py": ("* 5", "* 6")}, "a"),
    "a global that another reads": (
        {"toy/a.py": STATE, "toy/b.py": "from .a import TABLE\ndef b(x):\n    return TABLE\n"},
        {"toy/a.py": ("= 1", "= 2")},
        "ab",
    ),
    "a method of another library's subclass": (
        {"toy/c.py": SUBCLASS, "toy/b.py": "import elsewhere\ndef b(x):\n    return elsewhere.Base.find(x)\n"},
        {"toy/c.py": ("1", "2")},
        "b",
    ),
    "a module that a function imports": (
        {"toy/c.py": "X = 1\ndef c(): ...\n", "toy/b.py": "def b(x):\n    from .c import c\n"},
        {"toy/c.py": ("X = 1", "X = 1 / 0")},
        "b",
    ),
    "a function that another picks at import": (
        {"toy/c.py": "from .b import b\nFAST = 1\ndef pick(fast):\n    return b if fast else abs\nchosen = pick(FAST)\n"},
        {"toy/c.py": ("FAST = 1", "FAST = 0")},
        "b",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("added", "edits", "reached"), CASES.values(), ids=CASES)
def test_which_ops_an_edit_reaches(write, tmp_path, added, edits, reached):
    old = FILES | added
    new = old | {
        name: old[name].replace(*edit) if isinstance(edit, tuple) else edit for name, edit in edits.items()
    }
    new = {name: text for name, text in new.items() if text is not None}
    roots = (write(tmp_path / "old", old), write(tmp_path / "new", new))
    impact = analyse_impact(*(Release("toy", "", "", root, "toy") for root in roots))
    assert (impact and "".join(op for op in "ab" if not impact.misses([f"toy/{op}.py::{op}"]))) == reached
