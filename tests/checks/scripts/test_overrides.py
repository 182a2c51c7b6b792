"""A package that replaces torch's operators, and wraps its kernels in a launcher of its own."""

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("triton")

PACKAGE = """
    import triton, triton.language as tl

    class Wrapped(triton.KernelInterface):
        def __init__(self, fn):
            self.fn = fn
        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs), {}

    @Wrapped
    @triton.jit
    def _neg(x, y, n):
        i = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(y + i, -tl.load(x + i, i < n), i < n)

    def neg(x):
        x = x.contiguous()
        y = torch.empty_like(x)
        _neg[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
        return y

    def _unused(*args, **kwargs):
        raise SystemExit("the harness called an override")

    def enable(library):
        library.impl("neg", neg, "CUDA")
        for name in ("_to_copy", "copy_", "all", "mul.Tensor"):
            library.impl(name, _unused, "CUDA")
"""
SCRIPT = """
    x = torch.randn(4, 8, device="cuda")
    with torch.library._scoped_library("aten", "IMPL") as library:
        toy.enable(library)
        y = -x
    print(y.sum().item())
"""


def test_an_override_is_checked_as_an_op_and_serves_the_script_alone(gate):
    done = gate(PACKAGE, {"x = x.contiguous()": "pass"}, SCRIPT, "--no-causes")
    assert (done.status, "breaks toy.neg" in done.words) == (1, True), done.out
    assert "called an override" not in done.words


def test_a_triton_op_is_the_package_s_own(gate):
    package = PACKAGE.replace("@Wrapped\n", "\n").replace(
        "def neg(x):",
        "@torch.library.triton_op('other::neg', mutates_args=())\n    def neg(x: torch.Tensor) -> torch.Tensor:",
    )
    done = gate(package, {"x = x.contiguous()": "pass"}, "toy.neg(torch.randn(4, 8).cuda())", "--no-causes")
    assert (done.status, "breaks toy.neg" in done.words) == (1, True), done.out
