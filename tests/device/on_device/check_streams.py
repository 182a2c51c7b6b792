"""Work on several streams, and CUDA graphs."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def add_one(x, out, start, count):
    at = start + tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at, at < start + count, other=0) + 1, at < start + count)


def by_torch(x, out, start, count):
    torch.add(x[start : start + count], 1, out=out[start : start + count])


def by_kernel(x, out, start, count):
    add_one[(1,)](x, out, start, count)


WAITS = {
    "for the stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "for an event": lambda side: side.record_event().wait(),
    "on the host, for the stream": lambda side: side.synchronize(),
    "on the host, for an event": lambda side: side.record_event().synchronize(),
    "on the host, for the device": lambda side: torch.cuda.synchronize(),
}


def pair():
    made = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    return made


@pytest.mark.parametrize("write", [by_torch, by_kernel])
@pytest.mark.parametrize("wait", [*WAITS, None])
def test_a_result_from_another_stream_needs_a_wait(faults, write, wait):
    x, out, side = pair()
    with torch.cuda.stream(side):
        write(x, out, 0, 8)
    if wait:
        WAITS[wait](side)
    assert out.sum().item() == 16
    assert ["aten::sum reads it on the default stream" in each.detail for each in faults()] == [True] * (
        not wait
    )


@pytest.mark.parametrize("write", [by_torch, by_kernel])
@pytest.mark.parametrize(("second", "races"), [(4, 0), (3, 1)])
def test_two_streams_may_write_different_parts_of_a_tensor(faults, write, second, races):
    x, out, side = pair()
    with torch.cuda.stream(side):
        write(x, out, 0, 4)
    write(x, out, second, 4)
    assert len(faults()) == races


def test_interleaved_columns_do_not_race_and_an_overwritten_input_does(faults):
    x, out, side = pair()
    with torch.cuda.stream(side):
        out[::2] = x[::2]
    out[1::2] = 3
    assert faults() == []
    x.zero_()
    assert ["aten::copy_ reads it on stream" in each.detail for each in faults()] == [True]


def test_autograd_orders_its_own_streams():
    x, _, side = pair()
    x.requires_grad_()
    with torch.cuda.stream(side):
        y = x * x
    torch.cuda.current_stream().wait_stream(side)
    y.sum().backward()
    assert x.grad.tolist() == [2] * 8


@pytest.mark.parametrize("write", [by_torch, by_kernel])
def test_a_capture_does_nothing_and_a_replay_reads_the_present_values(write):
    x, total, _ = pair()
    graph = torch.cuda.CUDAGraph()
    scale = torch.tensor(2.0)
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        between = torch.empty_like(x)
        write(x, between, 0, 8)
        result = between * scale
        total += result
        noise = torch.rand_like(x)
    del between
    assert (total.tolist(), result.isnan().all().item()) == ([0] * 8, True)
    scale.fill_(100)  # A graph keeps the number that it was given.
    draws = []
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
        draws.append(noise.tolist())
    assert (result.tolist(), total.tolist(), draws[0] != draws[1]) == ([8] * 8, [14] * 8, True)


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_a_synchronisation_cannot_be_captured(action):
    x, *_ = pair()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        pytest.raises(RuntimeError, match="previous error during capture") as raised,
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        action(x)
    assert "not permitted when stream is capturing" in str(raised.value.__context__)


@pytest.mark.parametrize("joins", [True, False])
def test_a_stream_that_enters_a_capture_must_be_joined(joins):
    x, out, side = pair()
    graph = torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                by_kernel(x, out, 0, 8)
            if joins:
                torch.cuda.current_stream().wait_stream(side)

    if not joins:
        with pytest.raises(RuntimeError, match="unjoined work"):
            capture()
        return
    capture()
    graph.replay()
    assert out.tolist() == [2] * 8


def test_a_graphed_layer_trains():
    layer = torch.nn.Linear(4, 4).cuda()
    x = torch.randn(3, 4, device="cuda")
    expected = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    graphed = torch.cuda.make_graphed_callables(layer, (torch.zeros_like(x),))
    torch.testing.assert_close(torch.autograd.grad(graphed(x).square().sum(), layer.weight), expected)
