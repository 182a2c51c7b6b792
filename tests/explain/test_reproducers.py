import pytest

pytestmark = pytest.mark.slow

PACKAGE = """
    import torch

    def ramp(x):
        assert x.is_cuda
        return x * torch.arange(2, x.shape[-1] + 2, device="cuda")
"""
SUITE = """
    import torch
    from harness import Binding, Op, lookup
    from harness.strategies import alike, shapes

    def oracle(x):
        return x * torch.arange(1, x.shape[-1] + 1)

    ramp = Op("ramp", alike(["x"], shapes(rank=2)), oracle, dtypes=["float32"])
    binding = Binding("toy")

    @binding.op("ramp")
    def call(x):
        return lookup("toy.ramp")(x * 1) * 1  # More than a plain call, so the script needs the oracle.
"""


def test_an_oracle_that_makes_its_own_tensors_on_the_cpu_still_gives_reproducers(cli, write, tmp_path):
    write(tmp_path, {"new/toy/__init__.py": PACKAGE, "suite.py": SUITE})
    done = cli("check", "new", "--suite", "suite.py", "--only", "numerics", "--cases", 1, cwd=tmp_path)
    for aspect in ("forward", "backward"):
        (finding,) = done.found(id=f"numerics.ramp.{aspect}.ordinary")
        assert "run(oracle" in (done.folder / finding["reproducer"]).read_text()
