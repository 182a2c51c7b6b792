"""A softmax that gives zeros for a wholly masked row, where torch's gives NaN."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("masked rows")]

SOFTMAX = """
def {name}(x):
    peak = x.detach().amax(-1, keepdim=True)
    weights = (x - {shift}).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=0.5)
"""
GUARDED = "peak.masked_fill(peak == -torch.inf, 0)"
SHIFTS = {
    "unguarded": (GUARDED, "peak.masked_fill(peak == torch.inf, 0)"),
    "reworded": (GUARDED, "torch.where(peak > -torch.inf, peak, 0)"),
    "never_guarded": ("peak.clamp(max=torch.inf)", "peak.clamp_max(torch.inf)"),
}
SUITE = """
from harness import Binding, Op, lookup
from harness.strategies import alike, shapes

binding = Binding("toy")
""" + "".join(
    f"""
{name} = Op("{name}", alike(["x"], shapes()), lambda x: x.softmax(-1), dtypes=["float32"])
binding.op("{name}")(lambda x: lookup("toy.{name}")(x))
"""
    for name in SHIFTS
)
SCRIPT = f"""
import torch, toy
for name in {list(SHIFTS)}:
    getattr(toy, name)(torch.randn(4, 8))
"""
BY_A_SUITE_AND_BY_A_SCRIPT = pytest.mark.parametrize("prefix", ["", "toy."])


@pytest.fixture(scope="module")
def compared(cli, write, tmp_path_factory):
    files = {"suite.py": SUITE, "use.py": SCRIPT}
    for index, side in enumerate(["old", "new"]):
        functions = (SOFTMAX.format(name=name, shift=shifts[index]) for name, shifts in SHIFTS.items())
        files[f"{side}/toy/__init__.py"] = "import torch\n" + "".join(functions)
    flags = ["--suite=suite.py", "--script=use.py", "--only=numerics", "--cases=1", "--device=cpu"]
    folder = write(tmp_path_factory.mktemp("masked rows"), files)
    return cli("compare", "old", "new", *flags, "--no-causes", cwd=folder)


@BY_A_SUITE_AND_BY_A_SCRIPT
def test_a_lost_guard_is_found(compared, prefix):
    assert compared.classes(op=f"{prefix}unguarded", status="regressed") == {"a row of minus infinity"}


@BY_A_SUITE_AND_BY_A_SCRIPT
def test_another_guard_passes(compared, prefix):
    assert {each["status"] for each in compared.found(op=f"{prefix}reworded")} == {"same"}
    assert compared.found(op=f"{prefix}reworded", input_class="a row of minus infinity")


@BY_A_SUITE_AND_BY_A_SCRIPT
def test_nan_in_both_releases_is_no_finding(compared, prefix):
    found = compared.found(op=f"{prefix}never_guarded")
    assert {each["status"] for each in found} == {"same"}
