"""A backward pass with a path of its own for one upstream gradient, which no random draw reaches."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fast paths")]

LOSS = """
class _{name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, upstream):
        (gradient,) = ctx.saved_tensors
        if {test}:
            return {fast}
        return gradient * upstream

def {name}(x):
    return _{name}.apply(x)
"""
RIGHT = {"test": "torch.equal(upstream, torch.tensor(1.0))", "fast": "gradient"}
EDITS = {
    "wrong_result": {"fast": "gradient.abs()"},
    "wrong_number": {"test": "upstream == 1.5"},
    "reworded": {"test": "upstream == 1.0", "fast": "gradient.clone()"},
}
SUITE = """
from harness import Binding, Op, lookup
from harness.strategies import alike, shapes

binding = Binding("toy")
""" + "".join(
    f"""
{name} = Op("{name}", alike(["x"], shapes()), lambda x: x.square().sum(), dtypes=["float32"])
binding.op("{name}")(lambda x: lookup("toy.{name}")(x))
"""
    for name in EDITS
)
SCRIPT = f"""
import torch, toy
for name in {list(EDITS)}:
    (getattr(toy, name)(torch.randn(4, 8, requires_grad=True)) / 4).backward()
"""
BY_A_SUITE_AND_BY_A_SCRIPT = pytest.mark.parametrize("prefix", ["", "toy."])


@pytest.fixture(scope="module")
def project(write, tmp_path_factory):
    def package(edits):
        return "import torch\n" + "".join(LOSS.format(name=n, **RIGHT | edits.get(n, {})) for n in EDITS)

    files = {"old/toy/__init__.py": package({}), "new/toy/__init__.py": package(EDITS)}
    return write(tmp_path_factory.mktemp("fast paths"), files | {"suite.py": SUITE, "use.py": SCRIPT})


@pytest.fixture(scope="module")
def compared(cli, project):
    flags = ["--suite=suite.py", "--script=use.py", "--only=numerics", "--cases=1", "--device=cpu"]
    return cli("compare", "old", "new", *flags, "--no-causes", cwd=project)


@BY_A_SUITE_AND_BY_A_SCRIPT
@pytest.mark.parametrize(("op", "number"), [("wrong_result", 1.0), ("wrong_number", 1.5)])
def test_a_fault_in_it_is_found(compared, prefix, op, number):
    assert compared.classes(op=prefix + op, status="regressed") == {f"gradient filled with {number}"}


@BY_A_SUITE_AND_BY_A_SCRIPT
def test_a_rewording_of_it_passes(compared, prefix):
    assert {each["status"] for each in compared.found(op=f"{prefix}reworded")} == {"same"}
    assert compared.found(op=f"{prefix}reworded", input_class="gradient filled with 1.0")
    assert compared.report["unchecked"] == []


@BY_A_SUITE_AND_BY_A_SCRIPT
def test_the_reproducer_sends_the_same_gradient(compared, project, prefix):
    (finding,) = compared.found(op=f"{prefix}wrong_number", status="regressed")
    old, new = (compared.reproduce(finding, project / side) for side in ("old", "new"))
    assert old.returncode == 0
    assert b"AssertionError" in new.stderr


def test_the_finding_replays(cli, compared, project):
    (finding,) = compared.found(op="wrong_result", status="regressed")
    replay = ["replay", finding["id"], "--report", compared.folder, "--suite=suite.py"]
    assert [cli(*replay, side, cwd=project).status for side in ("old", "new")] == [0, 1]
