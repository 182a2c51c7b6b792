"""With no oracle, a fix reads as a fix, its reverse as a regression, and an invalid variant as nothing."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("laws")]

PACKAGE = """
import torch

class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * {gradient}

class _Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient{harmless})

def gradient(x):
    return _Scale.apply(x)

def strides(x):
    return {strides} * 2

def precision(x):
    return ((x.to({accumulator}) + 200) - 200).to(x.dtype)

class Centring(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        wide = x.to({accumulator})
        centred = wide - wide.mean(1, keepdim=True)
        return (centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + 1e-6)).to(x.dtype) + self.bias

def width(x):
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % 8))
    return {logarithm}.sum(1)

def undecided(x):
    return x + {constant}

def straight_through(x):
    return _Rounded.apply(x)

def probabilities(p):
    {check}
    return p.sqrt()

def indices(table, index):
    return {lookup}

def halves(x, gate):
    return x * gate.repeat(1, 2){harmless}

def large(x, weight):
    return x * weight * {large}
"""
WRONG = {
    "gradient": "gradient.flatten()[:1].expand_as(gradient)",
    "strides": "x.as_strided(x.shape, (x.shape[1], 1) if x.mT.is_contiguous() else x.stride())",
    "accumulator": "x.dtype",
    "logarithm": "(padded * padded.log())",
    "constant": 1,
    "harmless": "",
    "check": "",
    "lookup": "table[index % len(table)]",
    "large": "(1 if len(x) < 3000 else 2)",
}
RIGHT = {
    "gradient": "gradient",
    "strides": "x",
    "accumulator": "torch.promote_types(x.dtype, torch.float32)",
    "logarithm": "(x * x.log())",
    "constant": 2,
    "harmless": " * 1.0",
    "check": "assert (p >= 0).all() and (p.float().sum(-1) - 1).abs().max() < 0.05",
    "lookup": "table.index_select(0, index)",
    "large": 1,
}
SCRIPT = """
import torch, toy
x = torch.randn(6, 16, requires_grad=True)
for function in (toy.gradient, toy.strides, toy.precision, toy.undecided, toy.straight_through):
    function(x).sum().backward()
toy.Centring(16)(x + 0.7)
toy.width(torch.rand(6, 16) + 0.1)
toy.probabilities(x.softmax(-1))
toy.indices(x.t(), torch.randint(16, (30,)))
toy.halves(x, torch.randn(6, 8))
toy.large(torch.randn(4000, 1024), torch.randn(1024))
"""
DECIDED = {
    "toy.gradient": ("backward", "ordinary", "finite differences"),
    "toy.strides": ("forward", "input transposed", "contiguous tensors"),
    "toy.precision": ("forward", "bfloat16", "a higher precision"),
    "toy.width": ("forward", "other sizes", "NaN"),
}
FLAGS = ["--script", "train.py", "--only", "numerics", "--no-causes", "--full"]


@pytest.fixture(scope="module")
def folder(write, tmp_path_factory):
    files = {
        "wrong/toy/__init__.py": PACKAGE.format(**WRONG),
        "right/toy/__init__.py": PACKAGE.format(**RIGHT),
    }
    return write(tmp_path_factory.mktemp("laws"), files | {"train.py": SCRIPT})


@pytest.fixture(scope="module")
def both_ways(cli, folder):
    return {
        "fixed": cli("compare", "wrong", "right", *FLAGS, cwd=folder),
        "regressed": cli("compare", "right", "wrong", *FLAGS, cwd=folder),
    }


@pytest.mark.parametrize("status", ["fixed", "regressed"])
@pytest.mark.parametrize("op", DECIDED)
def test_a_law_decides_the_side(both_ways, op, status):
    aspect, input_class, words = DECIDED[op]
    (finding,) = both_ways[status].found(op=op, aspect=aspect, input_class=input_class, kind="numerics")
    assert (finding["status"], words in finding["summary"]) == (status, True), finding["summary"]
    assert {f["status"] for f in both_ways[status].found(op=op)} & {"fixed", "regressed"} == {status}


@pytest.mark.parametrize("direction", ["fixed", "regressed"])
@pytest.mark.parametrize("op", ["toy.undecided", "toy.large"])
def test_where_no_law_decides_the_releases_differ(both_ways, op, direction):
    (finding,) = both_ways[direction].found(id=f"numerics.{op}.forward.ordinary")
    assert (finding["status"], finding["summary"].startswith("differs from the old release")) == (
        "regressed",
        True,
    )


@pytest.mark.parametrize("direction", ["fixed", "regressed"])
@pytest.mark.parametrize("op", ["toy.straight_through", "toy.probabilities", "toy.indices", "toy.halves"])
def test_what_an_op_never_promised_is_no_alarm(both_ways, op, direction):
    findings = both_ways[direction].found(op=op)
    assert [f["id"] for f in findings if f["status"] not in ("same", "changed") or f["warning"]] == []
    assert any(f["cases"] for f in findings if f["input_class"] == "other values")


def test_a_release_that_became_more_accurate_never_regressed(both_ways):
    statuses = [
        {finding["status"] for finding in done.found(op="toy.Centring")} for done in both_ways.values()
    ]
    assert [each & {"fixed", "regressed"} for each in statuses] == [{"fixed"}, {"regressed"}]


def test_one_release_is_held_to_the_laws_alone(cli, folder):
    wrong, right = (cli("check", side, *FLAGS[:4], cwd=folder) for side in ("wrong", "right"))
    assert {finding["op"] for finding in wrong.found(status="regressed")} == {"toy.gradient", "toy.strides"}
    assert (wrong.status, right.status) == (1, 0), right.out


def test_a_saved_case_replays_from_the_recording_beside_its_report(cli, folder, both_ways):
    replay = [
        "replay",
        "numerics.toy.strides.forward.input-transposed",
        "--report",
        both_ways["regressed"].folder,
    ]
    assert [cli(*replay, folder / side).status for side in ("right", "wrong")] == [0, 1]


def test_bisection_and_history_take_a_script(cli, git, write, tmp_path):
    write(tmp_path, {"use.py": "import torch, toy\ntoy.undecided(torch.randn(4))", ".gitignore": "reports/"})
    git(tmp_path, "init")
    for name, constant in (("a", "1"), ("b", "1.0"), ("c", "2"), ("d", "2.0")):
        write(tmp_path, {"toy/__init__.py": f"def undecided(x):\n    return x + {constant}\n"})
        for step in (["add", "."], ["commit", "-m", name], ["tag", name]):
            git(tmp_path, *step)
    flags = ["git:a", "git:d", "--script", "use.py", "--cases", 1, "--only", "numerics"]
    first_bad = git(tmp_path, "rev-parse", "c").strip()
    assert f"The first bad one is git:{first_bad}." in cli("bisect", *flags, cwd=tmp_path).out
    assert f"toy.undecided from {first_bad[:10]}" in cli("history", *flags, cwd=tmp_path).words
