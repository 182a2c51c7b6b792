"""What the engine's check of `impl` cannot see: the module, the memory that is kept, and refusals.

On a GPU these run the Triton kernels, and elsewhere the torch path.
"""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks import abn_memory
from impl import norms
from impl.norms import InPlaceABN, abn, inplace_abn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_the_module_follows_batch_norm_through_training_and_eval(options):
    ours, theirs = InPlaceABN(3, device=DEVICE, **options), nn.BatchNorm2d(3, device=DEVICE, **options)
    for training in (True, True, False):
        x, dz = (randn(4, 3, 5, 5) * 2 + 1).requires_grad_(), randn(4, 3, 5, 5)
        z = ours.train(training)(x.clone())
        expected = nn.functional.leaky_relu(theirs.train(training)(x))
        assert_close(z, expected, atol=1e-4, rtol=1e-4)
        assert_close(
            torch.autograd.grad(z, [x, *ours.parameters()], dz),
            torch.autograd.grad(expected, [x, *theirs.parameters()], dz),
            atol=1e-4,
            rtol=1e-4,
        )
        assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_abn_keeps_only_its_overwritten_input(layout):
    x = randn(2, 4, 3, 3).requires_grad_().clone(memory_format=layout)
    address, strides = x.data_ptr(), x.stride()
    z = InPlaceABN(4, device=DEVICE)(x)
    assert z is x and (z.data_ptr(), z.stride()) == (address, strides)
    assert [t.data_ptr() for t in z.grad_fn.saved_tensors if t.numel() > 4] == [address]


def test_backward_leaves_the_output_alone_and_can_run_twice():
    x, dz = randn(4, 3, 5).requires_grad_(), randn(4, 3, 5)
    z = inplace_abn(x.clone())
    before = z.detach().clone()
    first, second = (torch.autograd.grad(z, x, dz, retain_graph=True) for _ in range(2))
    assert torch.equal(z, before) and torch.equal(first[0], second[0])


def test_autograd_notices_when_abn_overwrites_what_another_op_saved():
    z = inplace_abn(randn(4, 3).requires_grad_().sigmoid())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


def test_abn_works_on_a_slice_of_channels():
    x, dz = randn(4, 6, 5).requires_grad_(), randn(4, 6, 5)
    whole = x.clone()
    inplace_abn(whole[:, :3])
    expected = torch.cat([inplace_abn(x[:, :3].clone()), x[:, 3:]], dim=1)
    assert_close((whole, torch.autograd.grad(whole, x, dz)), (expected, torch.autograd.grad(expected, x, dz)))


def test_a_training_step_does_not_disturb_an_earlier_eval_call():
    layer, x = InPlaceABN(3, device=DEVICE), randn(8, 3).requires_grad_()
    expected = torch.autograd.grad(layer.eval()(x.clone()).sum(), x)
    z = layer(x.clone())
    layer.train()(randn(8, 3) * 9)
    assert_close(torch.autograd.grad(z.sum(), x), expected)


def test_a_weight_of_zero_gets_a_gradient():
    weight = torch.zeros(3, device=DEVICE, requires_grad=True)
    inplace_abn(randn(8, 3), weight).backward(randn(8, 3))
    assert weight.grad.abs().min() > 0


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_a_saturated_elu_gives_finite_gradients(dtype, alpha):
    x, weight = randn(64, 3, dtype=dtype).requires_grad_(), (randn(3) + 30).requires_grad_()
    z = inplace_abn(x.clone(), weight, activation="elu", activation_param=alpha)
    assert (z == -alpha).any()
    assert all(each.isfinite().all() for each in torch.autograd.grad(z, [x, weight], torch.randn_like(z)))


def test_a_negative_float16_output_does_not_underflow_to_the_other_slope():
    x = torch.tensor([[-1e-6], [1.0]], device=DEVICE, dtype=torch.float16, requires_grad=True)
    z = InPlaceABN(1, affine=False, device=DEVICE).eval()(x.clone())
    assert torch.autograd.grad(z.sum(), x)[0].flatten().tolist() == pytest.approx([0.01, 1], rel=1e-3)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_inputs_keep_float32_statistics_and_parameters(dtype):
    x, dz = randn(64, 3, 50, dtype=dtype) + 3, randn(64, 3, 50, dtype=dtype)
    half, full = InPlaceABN(3, device=DEVICE), InPlaceABN(3, device=DEVICE)
    half(x.clone()).backward(dz)
    full(x.float()).backward(dz.float())
    assert_close(half.state_dict(), full.state_dict())
    assert (half.weight.grad - full.weight.grad).norm() < 2 * torch.finfo(dtype).eps * full.weight.grad.norm()


def test_a_stack_of_convolutions_keeps_half_the_memory():
    x = randn(2, 4, 16, 16)
    plain, ours = (
        abn_memory.measure(abn_memory.stack(norm, 3, 4).to(DEVICE), x).saved
        for norm in (abn_memory.batch_norm_and_leaky_relu, InPlaceABN)
    )
    assert 0.49 < ours / plain < abn_memory.TARGET


@pytest.mark.parametrize("width", [1, 2])
def test_layer_norm_of_the_narrowest_rows(width):
    x, weight, dy = randn(5, width).requires_grad_(), randn(width), randn(5, width)
    y, expected = norms.layer_norm(x, weight, eps=0.1), nn.functional.layer_norm(x, [width], weight, eps=0.1)
    assert_close((y, torch.autograd.grad(y, x, dy)), (expected, torch.autograd.grad(expected, x, dy)))


@pytest.mark.parametrize("used", [0, 1])
def test_fused_add_rms_norm_with_one_output_unused(used):
    x, residual, dy = randn(3, 8).requires_grad_(), randn(3, 8).requires_grad_(), randn(3, 8)
    expected = (norms.rms_norm(x + residual), x + residual)[used]
    assert_close(
        torch.autograd.grad(norms.fused_add_rms_norm(x, residual)[used], [x, residual], dy),
        torch.autograd.grad(expected, [x, residual], dy),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: InPlaceABN(3, activation="relu"), "inverts the activation"),
        (lambda x: inplace_abn(x, activation_param=-0.1), "cannot be inverted"),
        (lambda x: inplace_abn(x, activation="elu", activation_param=0), "cannot be inverted"),
        (lambda x: inplace_abn(x.requires_grad_()), "leaf"),
        (lambda x: inplace_abn(x.requires_grad_()[:2]), "leaf"),
        (lambda x: inplace_abn(x[:1].expand(4, 3)), "expanded"),
        (lambda x: inplace_abn(x, training=False), "eval mode needs"),
        (lambda x: inplace_abn(x, running_mean=randn(3)), "or neither"),
        (lambda x: InPlaceABN(5, affine=False, track_running_stats=False)(x), r"takes \(N, 5"),
        (lambda x: abn.leaky_relu_backward(x, x[:2]), "dz is"),
        (lambda x: abn.elu_forward(x.requires_grad_()), "leaf"),
        (lambda x: norms.rms_norm(x, form="t5"), "the forms are"),
        (lambda x: norms.rms_norm(x.long()), "floating-point"),
        (lambda x: norms.layer_norm(x, eps=-1), "eps=-1"),
        (lambda x: norms.fused_add_rms_norm(x, x.half()), "residual is"),
        (lambda x: norms.group_norm(x, 0), "groups=0"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_input_alone(call, message):
    x = randn(4, 3)
    before = x.clone()
    with pytest.raises((ValueError, TypeError), match=message):
        call(x)
    assert torch.equal(x, before)
