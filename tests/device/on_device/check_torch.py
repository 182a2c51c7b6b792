"""torch treats the emulated card as it does a real one. The expected answers are an H200's."""

import copy
import ctypes
import io
import subprocess
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from harness.device.faults import FaultKind

CARD = torch.device("cuda", 0)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, dtype=F32, grad=False):
    return torch.randn(shape, dtype=dtype, device=CARD, requires_grad=grad)


@triton.jit
def add_one(source, target, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target + at, tl.load(source + at) + 1)


@pytest.mark.parametrize("low", [BF16, F16])
@pytest.mark.parametrize(
    ("function", "is_widened"),
    [
        *((each, True) for each in (torch.exp, torch.sum, torch.rsqrt, F.softplus, torch.norm)),
        (lambda x: x.softmax(0), True),
        (lambda x: x.log_softmax(0), True),
        (lambda x: x.cumsum(1), True),
        (lambda x: F.layer_norm(x, [4]), True),
        (torch.mean, False),
        (lambda x: x.float() @ x.float(), False),
        (lambda x: F.pad(x, (1, 1), "reflect"), False),
        (lambda x: F.avg_pool3d(x.expand(1, 2, 4, 4), 2), False),
        (lambda x: torch.nn.GRUCell(4, 4).cuda()(x.float()), False),
    ],
)
def test_autocast_follows_the_card_s_lists(function, is_widened, low):
    x = randn(4, 4, dtype=low, grad=True)
    with torch.autocast("cuda", low):
        result = function(x)
    result.sum().backward()
    assert (result.dtype, x.grad.dtype) == (F32 if is_widened else low, low)


def test_each_device_has_its_own_autocast():
    on_card, on_host = randn(2, 2), torch.randn(2, 2)
    for device, wanted in (("cuda", [BF16, F32]), ("cpu", [F32, BF16])):
        with torch.autocast(device, BF16):
            assert [(each @ each).dtype for each in (on_card, on_host)] == wanted


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(reentrant):
    def gradient(call):
        torch.manual_seed(3)
        x = randn(6, 6, grad=True)
        with torch.autocast("cuda", BF16):
            call(lambda x: F.dropout(x @ x).sin(), x).float().sum().backward()
        return x.grad

    assert torch.equal(
        gradient(lambda f, x: f(x)), gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    )


LAYERS = {
    "conv": (lambda: torch.nn.Conv1d(4, 4, 3, groups=4), (2, 4, 8)),
    "batch norm": (lambda: torch.nn.BatchNorm1d(4), (6, 4, 8)),
    "rms norm": (lambda: torch.nn.RMSNorm(8), (3, 8)),
    "lstm": (lambda: torch.nn.LSTM(8, 5), (3, 2, 8)),
    "gru": (lambda: torch.nn.GRU(8, 5), (3, 2, 8)),
    "transformer": (lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_a_training_step_agrees_with_the_host_s(name, options):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape)

    def trained(device):
        model = copy.deepcopy(layer).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-2, **options)
        result = model(x.to(device))
        (result[0] if isinstance(result, tuple) else result).sin().sum().backward()
        optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(trained(CARD), trained("cpu"), check_device=False, atol=1e-4, rtol=1e-4)


def test_loss_scaling_skips_a_step_that_overflows():
    weight = torch.ones(2, device=CARD, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(init_scale=4.0)
    for factor in (torch.inf, 0.5):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 2)


def test_an_override_for_cuda_runs_and_can_be_taken_back():
    x = torch.ones(1, device=CARD)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("neg", lambda x: x * 7, "CUDA")
        assert (x.neg().item(), x.cpu().neg().item()) == (7, -1)
    assert x.neg().item() == -1


def test_an_override_of_copy_can_hand_its_work_back_to_torch():
    composite = torch._C.DispatchKeySet(torch._C.DispatchKey.CompositeExplicitAutograd)
    x = torch.arange(3.0, device=CARD)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            "copy_", lambda *given: torch.ops.aten.copy_.default.redispatch(composite, *given), "CUDA"
        )
        assert torch.zeros(2, 3, device=CARD, dtype=torch.half).copy_(x).cpu().tolist() == [[0, 1, 2]] * 2


def test_a_custom_operator_gets_its_cuda_kernel_and_passes_opcheck():
    @torch.library.triton_op("checks::add_one", mutates_args={})
    def op(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(add_one)[(1,)](x, out, 4)
        return out

    op.register_autograd(lambda _, gradient: gradient.clone())
    assert op(torch.zeros(4, device=CARD)).tolist() == [1] * 4
    assert set(torch.library.opcheck(op, (randn(4, grad=True),)).values()) == {"SUCCESS"}


def test_attention_is_refused_where_no_enabled_back_end_takes_it():
    q = randn(1, 2, 8, 16)
    wanted = F.scaled_dot_product_attention(*[q.cpu()] * 3, is_causal=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        by_name = torch.ops.aten._scaled_dot_product_flash_attention(*[q.half()] * 3, is_causal=True)[0]
        for result in (F.scaled_dot_product_attention(*[q.half()] * 3, is_causal=True), by_name):
            torch.testing.assert_close(result.cpu().float(), wanted, atol=1e-2, rtol=0)
        with pytest.raises(RuntimeError, match="No available kernel"):
            F.scaled_dot_product_attention(q, q, q)


def test_products_have_the_card_s_rules():
    whole, fp8, one = (
        torch.ones(32, 32, device=CARD),
        randn(32, 32).to(torch.float8_e4m3fn),
        torch.ones((), device=CARD),
    )
    assert torch._int_mm(whole.char(), whole.char().t()).max() == 32
    assert torch._scaled_mm(fp8, fp8.t(), one, one, out_dtype=BF16).dtype == BF16
    for call in (
        lambda: whole.int() @ whole.int(),
        lambda: torch._int_mm(whole.char()[:16], whole.char().t()),
        lambda: torch._scaled_mm(fp8, fp8, one, one, out_dtype=BF16),
    ):
        with pytest.raises(RuntimeError):
            call()


@pytest.mark.parametrize(
    "mix",
    [
        lambda card, host: card + host,
        lambda card, host: host[card.long()],
        lambda card, host: torch.stack([card[0], host[0]]),
        lambda card, host: host[0].add_(card[0]),
        lambda card, host: card.index_put_((card.long(),), host),
        lambda card, host: torch.rand(1, device=CARD, generator=torch.Generator()),
    ],
)
def test_mixing_host_and_card_raises(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.zeros(3, device=CARD), torch.zeros(3))


def test_host_scalars_and_indices_may_be_mixed_in():
    x, leaf = torch.arange(3.0, device=CARD), torch.ones(3, requires_grad=True)
    (x[torch.tensor([2, 1, 0])] * torch.tensor(2.0) * leaf.cuda()).sum().backward()
    assert (leaf.grad.device.type, leaf.grad.tolist()) == ("cpu", [4, 2, 0])


def test_results_views_and_resized_outputs_share_memory_as_they_should():
    x = torch.zeros(2, 2, device=CARD)
    torch.view_as_complex(x).add_(1j)
    out = torch.empty(0, device=CARD)
    assert torch.add(x, 1, out=out) is out
    view = out[0]
    out.resize_(3, 2)[0] = 5
    assert (x.tolist(), view.tolist(), out[1].tolist()) == ([[0, 1]] * 2, [5, 5], [1, 2])
    with pytest.raises(RuntimeError, match="memory location"):
        x.view(-1)[1:].add_(x.view(-1)[:-1])


def test_threads_share_tensors_without_seeing_them_change_sides():
    x, seen = randn(64, 64), set()

    def work():
        seen.update(
            (x @ x).device == x.device == torch.ones(1, device=CARD).device == CARD for _ in range(300)
        )

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert seen == {True}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_gives_pinned_host_batches_that_a_kernel_can_read(workers):
    batch = next(iter(DataLoader(torch.zeros(8), 4, num_workers=workers, pin_memory=True)))
    out = torch.empty(4, device=CARD)
    add_one[(1,)](batch, out, 4)
    assert (batch.is_cpu, batch.is_pinned(), torch.ones(1).is_pinned(), out.tolist()) == (
        True,
        True,
        False,
        [1] * 4,
    )


def test_saved_tensors_come_back_where_they_were_or_are_sent():
    file = io.BytesIO()
    torch.save([torch.ones(2, device=CARD), torch.ones(2)], file)

    def loaded(**options):
        return [
            (each.device.type, each.sum().item())
            for each in torch.load(io.BytesIO(file.getvalue()), **options)
        ]

    assert loaded() == [("cuda", 2), ("cpu", 2)]
    assert (loaded(map_location="cpu"), loaded(map_location="cuda")) == ([("cpu", 2)] * 2, [("cuda", 2)] * 2)


def test_storages_and_older_ways_to_make_a_tensor():
    x = torch.cuda.FloatTensor([1, 2])
    x.untyped_storage().resize_(64)
    with torch.device("cuda"):
        made = [
            x,
            torch.zeros(1),
            copy.deepcopy(x),
            torch.from_dlpack(x),
            x.cpu().type(torch.cuda.HalfTensor),
        ]
    assert {each.device for each in (*made, torch.UntypedStorage(8, device="cuda"))} == {CARD}
    assert (x.tolist(), x.untyped_storage().nbytes(), isinstance(x, torch.cuda.FloatTensor)) == (
        [1, 2],
        64,
        True,
    )


def test_a_wrapper_subclass_is_on_the_card():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = torch.nn.Parameter(TwoTensor(randn(2), randn(2))) * 2
    assert (pair.device, pair.a.device) == (CARD, CARD)


def test_sparse_tensors():
    table = torch.nn.Embedding(4, 2, sparse=True).cuda()
    before = table.weight.detach().clone()
    for _ in range(2):
        table(torch.tensor([1], device=CARD)).sum().backward()
    torch.optim.SGD(table.parameters(), lr=1).step()
    torch.testing.assert_close((before - table.weight)[:, 0].cpu(), torch.tensor([0.0, 2, 0, 0]))
    torch.testing.assert_close(before.to_sparse_csr() @ before.T, before @ before.T)


def test_the_card_has_a_generator_of_its_own():
    torch.manual_seed(5)
    host = torch.get_rng_state()
    state = torch.cuda.get_rng_state()
    first, second = torch.rand(4, device=CARD), torch.rand(4, device=CARD)
    generator = torch.cuda.default_generators[0]
    assert (len(state), generator.initial_seed(), generator.get_offset() > 0) == (16, 5, True)
    torch.cuda.set_rng_state(state)
    again = [
        torch.rand(4, device=CARD, generator=each) for each in (None, torch.Generator(CARD).manual_seed(5))
    ]
    assert [torch.equal(first, each) for each in (*again, second)] == [True, True, False]
    assert torch.equal(host, torch.get_rng_state())


def test_streams_and_memory_are_the_same_through_every_interface():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        assert (
            torch._C._cuda_getCurrentRawStream(0)
            == side.cuda_stream
            == torch.accelerator.current_stream().stream_id
        )
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(1000, device=CARD)
    assert torch.cuda.max_memory_allocated() == torch.accelerator.max_memory_allocated() >= before + 4000
    assert torch.accelerator.current_accelerator().type == "cuda"


def test_nvidia_smi_and_nvml_describe_the_same_card():
    card = torch.cuda.get_device_properties(0)
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    assert subprocess.check_output(query, text=True) == f"{card.name}, 9.0, {card.total_memory // 2**20}\n"
    nvml, handle, name = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(handle)) == 0
    assert (nvml.nvmlDeviceGetName(handle, name, 96), name.value.decode()) == (0, card.name)


def test_an_nccl_group_of_one():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), device_ids=[0])
        model(randn(3, 2)).sum().backward()
        x, gathered, scattered, objects = (
            randn(4),
            torch.zeros(4, device=CARD),
            torch.zeros(4, device=CARD),
            [None],
        )
        dist.all_gather_into_tensor(gathered, x)
        dist.reduce_scatter_tensor(scattered, x)
        dist.all_gather_object(objects, "text")
        dist.barrier()
        assert (dist.get_backend(), model.module.bias.grad.item(), objects) == ("nccl", 3, ["text"])
        assert gathered.tolist() == scattered.tolist() == x.tolist()
    finally:
        dist.destroy_process_group()


class Window:
    """It has only what Triton's launcher asks for."""

    def __init__(self, tensor, start):
        self.dtype = tensor.dtype
        self.data_ptr = lambda: tensor.untyped_storage().data_ptr() + start * tensor.itemsize


def test_anything_with_an_address_is_a_pointer_and_is_checked(faults):
    x, out = torch.arange(6.0, device=CARD) * 2, torch.zeros(4, device=CARD)
    add_one[(1,)](Window(x, 2), Window(out, 0), 4)
    assert (out.tolist(), faults()) == ([5, 7, 9, 11], [])
    add_one[(1,)](x, Window(out, 1), 4)
    assert [each.kind for each in faults()] == [FaultKind.STRAY_WRITE]
    with pytest.raises(ValueError, match="cpu tensor"):
        add_one[(1,)](Window(torch.zeros(4), 0), out, 4)


@pytest.mark.parametrize("dtype", [F32, BF16, F16, torch.float64])
@pytest.mark.parametrize(
    "use", [lambda x: x.tolist(), lambda x: (x * 2).bfloat16().sum().item(), lambda x: x > 0]
)
def test_a_result_that_depends_on_empty_memory_is_named(faults, dtype, use):
    x = torch.empty(8, dtype=dtype, device=CARD)
    x[:6] = 1
    use((x + 1)[:6])  # Padding may be computed with, and then left behind.
    use(torch.full_like(x, torch.nan))
    assert faults() == []
    use(x)
    (fault,) = faults()
    assert (fault.kind, fault.lines[0].file) == (FaultKind.UNINITIALISED, __file__)


def test_layer_norm_of_16_bits_keeps_its_sums_in_float32():
    x, gradient = torch.randn(2, 2000, 8, device="cuda").half()
    weight, bias = (torch.ones(8, device="cuda").half().requires_grad_() for _ in range(2))
    result, mean, _ = torch.native_layer_norm(x, [8], weight, bias, 1e-5)
    assert (result.dtype, mean.dtype) == (torch.float16, torch.float32)
    (summed,) = torch.autograd.grad(result, bias, gradient)
    torch.testing.assert_close(summed, gradient.double().sum(0).half())
