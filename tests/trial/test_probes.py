"""What further calls of a release can tell: which argument is a seed, and what the true slope is."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
from hypothesis import strategies as st

from harness.cases import properties, samples
from harness.cases.case import CALL, Case, InputClass
from harness.cases.tensors import input_values
from harness.judge.distribution import has_same_draws
from harness.judge.reference import from_results
from harness.judge.reference_source import Evaluation
from harness.recording.capture import Capture
from harness.recording.model import Invocation, Sizes
from harness.recording.sizes import resized
from harness.suite.op import Op
from harness.trial import gradients, seeds
from harness.trial.differences import flat


def recorded(**arguments):
    capture = Capture("toy", "")
    args = capture.finish(capture.arguments(arguments), Invocation(0, "toy.f"))
    for each in capture.samples.values():
        samples.remember(each.digest, getattr(torch, each.dtype), each.shape, each.content)
    return args


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@dataclass
class Function:
    call: Any

    def evaluate(self, case, inputs, upstream, draw=0):
        try:
            output = self.call(**{name: each for name, each in case.args.items() if name != CALL} | inputs)
        except IndexError:
            return None
        return Evaluation({"forward": {"output": output}, "backward": {}}, {"output": normal(*output.shape, seed=9)})  # fmt: skip

    def reference(self, **arguments):
        case = Case("f", recorded(**arguments), InputClass(), "float32", 0)
        inputs = input_values(case)
        return from_results(Op("f", st.none()), case, inputs, self.evaluate(case, inputs, None))


ARGUMENTS = {
    "dropout": (True, 7, lambda x, n: x * (normal(*x.shape, seed=n) > 0)),
    "one noise for all": (True, 7, lambda x, n: x + normal(1, seed=n)),
    "a seed in a tensor": (True, torch.tensor([7]), lambda x, n: x + normal(*x.shape, seed=int(n))),
    "a shift": (False, 7, lambda x, n: x.roll(n)),
    "a position": (False, 7, lambda x, n: x * (n * 0.5 ** torch.arange(100)).cos()),
    "an angle": (False, 7, lambda x, n: x * torch.tensor(n * 1.6).cos()),
    "an index": (False, 0, lambda x, n: x.flatten()[n : n + 1].reshape(-1)[[0]]),
    "a clamped index": (False, 0, lambda x, n: x.flatten()[[min(n, 299)]]),
    "a count": (False, 7, lambda x, n: x / n),
    "unused": (False, 7, lambda x, n: x),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_seed_is_known_by_what_it_does(name):
    is_seed, value, call = ARGUMENTS[name]
    function = Function(call)
    seeded = seeds.with_seeds(function.reference(x=normal(3, 100), n=value), function)
    assert (seeded.seeds if seeded else ()) == ("n",) * is_seed


def test_other_noise_on_large_values_is_another_draw():
    function = Function(lambda x, n: x + normal(*x.shape, seed=n))
    seeded = seeds.with_seeds(function.reference(x=normal(3, 100) + 256, n=7), function)
    same, other = (
        seeds.Reseeded(function, ["n"]).evaluate(seeded.case, seeded.inputs, {}, draw) for draw in (0, 500)
    )
    expected = seeded.expected["forward"]["output"]
    assert has_same_draws(("forward", "output"), same, expected, seeded.draws)
    assert not has_same_draws(("forward", "output"), other, expected, seeded.draws)


def test_a_release_that_ignores_one_of_two_seeds_is_not_excused():
    both = Function(lambda x, a, b: x + normal(*x.shape, seed=1000 * a + b))
    one = Function(lambda x, a, b: x + normal(*x.shape, seed=a))
    reference = both.reference(x=normal(3, 100), a=1, b=2)
    paths = seeds.with_seeds(reference, both).seeds
    assert (paths, seeds.uses_each(paths, reference, one)) == (("a", "b"), False)


def normalise(x):
    return x / x.cumsum(-1)


def true_gradient(call, x):
    leaf = x.double().requires_grad_()
    return flat(torch.autograd.grad(call(leaf), leaf, normal(*x.shape, seed=9).double())[0])


def test_a_pole_nearby_does_not_make_the_right_gradient_look_wrong():
    x = normal(8, 32)
    x[0, 5] = 1e-3 - x[0, :5].sum()
    function = Function(normalise)
    claims = [true_gradient(lambda x: x / x.cumsum(-1).detach(), x), true_gradient(normalise, x)]
    errors = gradients.Disagreement([function] * 2, function.reference(x=x), "x", claims).errors()
    assert errors and all(old > 0.9 and new < 0.1 for old, new in errors)


@pytest.mark.parametrize("seed", range(12))
def test_many_poles_do_not_either(seed):
    x = normal(16, 64, seed=seed)
    function = Function(normalise)
    claims = [true_gradient(lambda x: x / x.cumsum(-1).detach(), x), true_gradient(normalise, x)]
    errors = gradients.Disagreement([function] * 2, function.reference(x=x), "x", claims).errors()
    assert errors and all(old > 0.5 and new < 0.2 for old, new in errors)


@pytest.mark.parametrize(("same", "other", "is_off"), [(1, 1, False), (0.9, 1, True), (1, 1.2, True)])
def test_a_fix_does_not_excuse_a_smaller_mistake(same, other, is_off):
    x = normal(256)
    function = Function(torch.sin)
    truth = true_gradient(torch.sin, x)
    was_wrong = truth.abs() > 1
    claims = [truth * ~was_wrong, truth * torch.where(was_wrong, same, other)]
    disagreement = gradients.Disagreement([function] * 2, function.reference(x=x), "x", claims)
    assert disagreement.new_is_still_off(claims[0] != claims[1]) == is_off


def at_size(tensor, size, **factors):
    args = resized(recorded(x=tensor), {len(tensor): size}, Sizes.VARIED)
    return input_values(Case("f", args, InputClass(**factors), "float32", 0, magnitude=8))["x"]


def test_resizing_keeps_distinct_values_distinct():
    assert len(at_size(normal(16), 4097).unique()) == 4097
    assert len(at_size(normal(16), 1000, values="any common offset").unique()) == 1000
    assert len(at_size(torch.arange(16).flip(0), 100).unique()) == 100


def test_resizing_keeps_a_quantiser_s_levels():
    levels = normal(64).mul(2).round() / 4
    assert set(at_size(levels, 1000).tolist()) == set(levels.tolist())


def test_rotations_stay_rotations_at_other_values():
    phases = torch.polar(torch.ones(16), normal(16))
    assert properties.of(at_size(phases, 40, values="other values")) == [properties.UNIT_MODULUS]
