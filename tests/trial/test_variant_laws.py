"""Complex tensors, invented ties, seeds and finite differences, from a script to its report."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("variant laws")]

PACKAGE = """
import torch

def _with_gradient(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Function.apply

def rotate(z, phases):
    return _with_gradient(torch.mul, lambda g, z, w: (g * w.conj(), None))(z, phases)
def cube(z):
    return _with_gradient(lambda z: z**3, lambda g, z: 3 * g * z**2)(z)
def spectrum(z):
    return torch.fft.fft(z)
def route(scores):
    return scores.argmax(-1)
def choose(scores):
    return scores.argmin(-1)
def noisy(x, key):
    return x + torch.randn(32, generator=torch.Generator().manual_seed(key))
def jitter(x, key):
    return x + torch.rand(32, generator=torch.Generator().manual_seed(key))
_CALLS = []
def cached(x):
    _CALLS.append(x.shape)
    return x * 2
"""
EDITS = {
    "g * w.conj()": "g * w",
    "3 * g * z**2": "3 * g * z.conj() ** 2",
    "fft(z)": "fft(z) * (1 + 1j * (z.shape[-1] > 8))",
    "scores.argmax(-1)": "scores.shape[-1] - 1 - scores.flip(-1).argmax(-1)",
    "scores.argmin(-1)": "scores.bfloat16().argmin(-1)",
    "torch.randn(32,": "-1 * torch.randn(32,",
    "torch.rand(32,": "0.5 * torch.rand(32,",
    "return x * 2": "return x * (2 if _CALLS[0] == x.shape else 3)",
}
SCRIPT = """
import torch, toy
z = torch.randn(3, 8, dtype=torch.complex64, requires_grad=True)
toy.rotate(z, torch.polar(torch.ones(8), torch.randn(8))).abs().sum().backward()
toy.cube(z).real.sum().backward()
toy.spectrum(z.detach())
toy.route(torch.rand(16, 64))
toy.choose(1 + torch.rand(16, 64) / 8)
toy.noisy(torch.arange(1), 11)
toy.jitter(torch.arange(1), 11)
toy.cached(torch.randn(4, 8))
"""


@pytest.fixture(scope="module")
def folder(write, tmp_path_factory):
    new = PACKAGE
    for before, after in EDITS.items():
        assert new.count(before) == 1
        new = new.replace(before, after)
    files = {"old/toy/__init__.py": PACKAGE, "new/toy/__init__.py": new, "train.py": SCRIPT}
    return write(tmp_path_factory.mktemp("laws"), files)


@pytest.fixture(scope="module")
def compared(cli, folder):
    flags = ["--script", "train.py", "--cases", 1, "--only", "numerics", "--no-causes"]
    return cli("compare", "old", "new", *flags, cwd=folder)


def statuses(compared, op):
    return {finding["status"] for finding in compared.found(op=f"toy.{op}")} & {"regressed", "fixed"}


def test_finite_differences_say_which_complex_gradient_is_wrong(compared):
    assert (statuses(compared, "rotate"), statuses(compared, "cube")) == ({"regressed"}, {"fixed"})
    assert "finite differences" in compared.found(id="numerics.toy.rotate.backward.ordinary")[0]["summary"]


def test_complex_tensors_are_resized(compared):
    regressed = compared.classes(op="toy.spectrum", status="regressed")
    assert "other sizes" in regressed and "ordinary" not in regressed


def test_only_the_ties_that_a_variant_invented_are_excused(compared):
    assert (statuses(compared, "route"), statuses(compared, "choose")) == (set(), {"regressed"})
    assert "bfloat16" in compared.classes(op="toy.route", status="changed")


def test_an_argument_that_acts_as_a_seed_makes_the_distribution_count(compared):
    assert (statuses(compared, "noisy"), statuses(compared, "jitter")) == (set(), {"regressed"})
    assert "another distribution" in compared.found(id="numerics.toy.jitter.forward.ordinary")[0]["summary"]


@pytest.mark.parametrize("op", ["rotate", "cube", "spectrum"])
def test_complex_findings_have_reproducers(compared, op):
    (status,) = statuses(compared, op)
    assert compared.found(op=f"toy.{op}", status=status)[0]["reproducer"]


def test_a_reproducer_that_does_not_fail_by_itself_is_withheld(compared):
    """The fault needs an earlier call, which the script does not make."""
    found = compared.found(op="toy.cached", status="regressed")
    assert found and not any(each["reproducer"] for each in found)
    (notice,) = (each for each in compared.report["notices"] if "no reproducer" in each)
    assert "in toy.cached:" in notice
