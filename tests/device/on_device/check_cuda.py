"""Code that was written for a GPU runs unchanged, and its mistakes with devices still raise."""

import pytest
import torch
import triton


def test_it_answers_as_one_card():
    properties = torch.cuda.get_device_properties(0)
    assert (torch.cuda.device_count(), properties.major, properties.multi_processor_count) == (1, 9, 132)
    assert triton.runtime.driver.active.get_current_target().arch == 90
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.zeros(1, device="cuda:1")


def test_tensors_keep_their_side():
    host = torch.ones(4)
    moved = host.cuda()
    moved += 1
    assert [each.is_cuda for each in (host, host[1:] * 2, moved, moved[1:] * 2, moved.cpu())] == [
        False,
        False,
        True,
        True,
        False,
    ]
    assert (str(torch.empty_like(moved).device), host.tolist()) == ("cuda:0", [1] * 4)
    with pytest.raises(RuntimeError, match="same device"):
        host + moved
    with pytest.raises(TypeError, match="numpy"):
        moved.numpy()


def test_a_training_step_under_autocast():
    model = torch.nn.Linear(8, 2).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    before = model.weight.detach().clone()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.autocast("cuda", torch.bfloat16):
        out = model(torch.randn(4, 8, device="cuda"))
    torch.cuda.current_stream().wait_stream(side)
    out.sum().backward()
    optimizer.step()
    end.record()
    assert (out.dtype, model.weight.grad.is_cuda, start.elapsed_time(end) > 0) == (torch.bfloat16, True, True)
    assert not torch.equal(model.weight, before)


def test_a_backward_function_is_on_the_card_too():
    class Marks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.full((2,), 3.0 * gradient.is_cuda, device="cuda")

    x = torch.ones(2, device="cuda", requires_grad=True)
    Marks.apply(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_product_of_16_bit_matrices_can_have_a_float32_result():
    x = torch.full((1, 257), 1.0, dtype=torch.bfloat16, device="cuda")  # 257 is no bfloat16.
    total = torch.mm(x, x.T, out_dtype=torch.float32)
    torch.addmm(total, x, x.T, out_dtype=torch.float32, out=total)
    assert (total.dtype, total.item(), total.is_cuda) == (torch.float32, 514, True)
    with pytest.raises(RuntimeError, match="must be the same"):
        torch.mm(x, x.T.half(), out_dtype=torch.float32)


def test_its_classes_can_stand_in_annotations():
    assert torch.cuda.CUDAGraph | torch.cuda.Stream | torch.cuda.Event | None
