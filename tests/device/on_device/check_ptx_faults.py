"""What the executor of PTX reports. Each faulty kernel stands beside a correct twin."""

import pytest
import torch

from benchmarks.cuda_agreement.launching import launch
from harness.device.faults import CannotExecute, FaultKind, KernelError

KERNEL = """
.version 8.4
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
{declarations}
.visible .entry probe(.param .u64 first, .param .u64 second) {bounds}
{{
.reg .b32 %t, %block, %v, %w, %s, %mine, %next, %n;
.reg .b64 %x, %y, %xt, %yt, %z;
.reg .pred %p, %first;
.shared .align 16 .b8 tile[256];
.shared .align 4 .b8 neighbour[256];
ld.param.u64 %x, [first]; ld.param.u64 %y, [second];
mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %s, tile; setp.eq.u32 %first, %t, 0;
mad.lo.u32 %n, %block, 64, %t; mad.wide.u32 %xt, %n, 4, %x; mad.wide.u32 %yt, %n, 4, %y;
mad.lo.u32 %mine, %t, 4, %s; xor.b32 %next, %t, {apart}; mad.lo.u32 %next, %next, 4, %s;
{code};
ret;
}}
"""


def run(code, blocks=1, threads=64, x=None, apart=32, shared=0, declarations="", bounds=""):
    x = torch.ones(64 * blocks, device="cuda") if x is None else x
    y = torch.zeros(64 * blocks, dtype=torch.int32, device="cuda")
    launch(
        KERNEL.format(code=code, apart=apart, declarations=declarations, bounds=bounds),
        [x, y],
        blocks,
        threads,
        shared,
    )
    return y


EXCHANGE = "st.shared.b32 [%mine], %t; {} ld.shared.b32 %v, [%next]; st.global.b32 [%yt], %v"
FILLED = "st.shared.b32 [%mine], 1; bar.sync 0;"
LAST_BLOCK = """
@%first st.global.b32 [%yt], 7; {} bar.sync 0; @!%first bra done;
atom.global.inc.u32 %v, [%x], 100; setp.ne.u32 %p, %v, 3; @%p bra done;
ld.global.b32 %w, [%y]; st.global.b32 [%x+4], %w; done: nanosleep.u32 0
"""
LOCK = """
@!%first bra done; again: atom.global.cas.b32 %v, [%x], 0, 1; setp.ne.u32 %p, %v, 0; @%p bra again;
ld.global.b32 %w, [%y]; add.u32 %w, %w, 1; st.global.b32 [%y], %w; {} atom.global.exch.b32 _, [%x], 0; done: nanosleep.u32 0
"""
COPY = "cp.async.ca.shared.global [%mine], [%xt], 4; cp.async.commit_group; {} ld.shared.b32 %v, [%mine]; st.global.b32 [%yt], %v"
GUARDED = "setp.lt.u32 %p, %t, {}; @!%p bra past; bar.sync 0; past: st.global.b32 [%yt], 1"
TWINS = {
    "a read past the end": (FaultKind.STRAY_READ, "ld.global.b32 %v, [%xt+{}]", "4", "0", {}),
    "a write before the start": (FaultKind.STRAY_WRITE, "st.global.b32 [%yt+{}], 1", "-4", "0", {}),
    "a shared read into the next variable": (FaultKind.STRAY_READ, "st.shared.b32 [neighbour], 1; ld.shared.b32 %v, [%mine+{}]", "4", "0", {}),
    "too little dynamic shared memory": (FaultKind.STRAY_WRITE, "st.shared.b32 [dynamic+{}], 1", "16", "12", {"shared": 16}),
    "a local array's end": (FaultKind.STRAY_WRITE, ".local .b32 own[4]; st.local.b32 [own+{}], 1", "16", "12", {}),
    "a missing block barrier": (FaultKind.RACE, FILLED + EXCHANGE, "", "bar.sync 0;", {}),
    "a warp barrier between warps": (FaultKind.RACE, FILLED + EXCHANGE, "bar.warp.sync -1;", "bar.sync 1, 64;", {}),
    "a missing warp barrier": (FaultKind.RACE, FILLED + EXCHANGE, "", "bar.warp.sync -1;", {"apart": 1}),
    "a barrier of half a warp": (FaultKind.RACE, FILLED + EXCHANGE.format("and.b32 %w, %t, 16; shl.b32 %w, 0xffff, %w; bar.warp.sync {};"), "%w", "-1", {"apart": 16}),
    "a write before all have read": (FaultKind.RACE, FILLED + "ld.shared.b32 %v, [%s]; {} setp.eq.u32 %p, %t, 63; @%p st.shared.b32 [%s], 9", "", "bar.sync 0;", {}),
    "a sum without an atomic": (FaultKind.RACE, "@%first {}", "ld.global.b32 %v, [%y]; add.u32 %v, %v, 1; @%first st.global.b32 [%y], %v", "red.global.add.u32 [%y], 1", {"blocks": 3}),
    "blocks that leave different values": (FaultKind.RACE, "st.global.b32 [%y], {}", "%block", "5", {"blocks": 3}),
    "halves of one word": (FaultKind.RACE, "st.global.b32 [%yt], 0x10001; bar.sync 0; shr.u32 %v, %t, {}; mad.wide.u32 %z, %v, 2, %y; st.global.b16 [%z], %t", "1", "0", {}),
    "a counter without a fence": (FaultKind.RACE, LAST_BLOCK, "", "membar.gl;", {"blocks": 4, "x": "zeros"}),
    "a lock without a fence": (FaultKind.RACE, LOCK, "", "membar.gl;", {"blocks": 4, "x": "zeros"}),
    "shared memory that nothing wrote": (FaultKind.UNINITIALISED, "ld.shared.b32 %v, [%mine]; max.f32 %v, %v, 0f00000000; selp.b32 %v, %v, 0, {}; st.global.b32 [%yt], %v", "%first", "0", {}),
    "a tensor that nothing wrote": (FaultKind.UNINITIALISED, "ld.global.f32 %v, [%xt]; add.f32 %v, %v, %v; st.global.b32 [%yt], {}", "%v", "%t", {"x": "empty"}),
    "a copy that is not waited for": (FaultKind.UNINITIALISED, COPY, "cp.async.wait_group 1;", "cp.async.wait_group 0;", {}),
    "a barrier that a warp skips": (FaultKind.DIVERGENT_BARRIER, GUARDED, "32", "64", {}),
    "a barrier that some lanes skip": (FaultKind.DIVERGENT_BARRIER, GUARDED, "48", "64", {}),
    "a barrier beside an early exit": (FaultKind.DIVERGENT_BARRIER, "setp.lt.u32 %p, %t, 40; @%p bra wait; st.global.b32 [%yt], 2; {}; wait: bar.sync 0; past: st.global.b32 [%yt], 1", "bra past", "ret", {}),
    "two barriers in one warp": (FaultKind.DIVERGENT_BARRIER, "@%first bra other; {0}; bra done; other: {0}; done: nanosleep.u32 0", "bar.sync 0", "barrier.sync 0", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_a_fault_is_reported_and_its_twin_is_not(name, faults):
    kind, code, wrong, right, options = TWINS[name]
    for choice, expected in ((right, set()), (wrong, {kind})):
        x = getattr(torch, options["x"])(256, device="cuda") if "x" in options else None
        run(code.format(choice), **{**options, "x": x})
        assert {each.kind for each in faults()} == expected


def test_a_stray_access_is_reported_even_where_another_tensor_lies(faults):
    other = torch.ones(64, device="cuda")
    x = torch.ones(64, device="cuda")
    found = run(f"ld.global.b32 %v, [%x+{other.data_ptr() - x.data_ptr()}]; st.global.b32 [%yt], %v", x=x)
    assert [each.what for each in faults()] == ["outside the tensor of argument 1"]
    assert found.view(torch.float32).isnan().all()


def test_a_pointer_from_a_table_may_lead_to_any_tensor_of_the_card(faults):
    code = "ld.global.b64 %z, [%x]; ld.global.b32 %v, [%z]; st.global.b32 [%yt], %v"
    for other, kinds in (
        (torch.full((4,), 3, dtype=torch.int32, device="cuda"), []),
        (torch.ones(4), [FaultKind.STRAY_READ]),
    ):
        found = run(code, x=torch.tensor([other.data_ptr()], device="cuda"))
        assert [each.kind for each in faults()] == kinds and bool((found == 3).all()) != bool(kinds)


def test_blocks_can_wait_for_later_ones():
    code = """@!%first bra wait; red.global.add.u32 [%x], 1; again: ld.volatile.global.b32 %v, [%x];
    setp.lt.u32 %p, %v, 20; @%p bra again; wait: bar.sync 0; ld.volatile.global.b32 %v, [%x]; st.global.b32 [%yt], %v"""
    assert (run(code, blocks=20, x=torch.zeros(1, device="cuda")) == 20).all()


def test_the_lanes_of_a_warp_can_take_turns_at_a_lock():
    assert (
        run(LOCK.replace("@!%first bra done;", "").format("membar.gl;"), x=torch.zeros(1, device="cuda"))[0]
        == 64
    )


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        ("ld.global.v2.b32 {%v, %w}, [%x+4]", {}, "misaligned address"),
        ("st.shared.b32 [%s+2], 1", {}, "misaligned address"),
        ("@%first trap", {}, "thread 0 of block 0 ran into a trap"),
        (
            "again: ld.volatile.global.b32 %v, [%y]; setp.eq.u32 %p, %v, 0; @%p bra again",
            {"threads": 1},
            "never ends",
        ),
        ("shr.u32 %v, %t, 5; bar.sync %v", {}, "never ends"),
        ("ret", {"threads": 1025}, "a block of 1025 threads"),
        ("ret", {"bounds": ".maxntid 32, 1, 1"}, "where it may have 32"),
        ("ret", {"blocks": 0}, "a grid of"),
        ("ret", {"shared": 49 * 1024}, "dynamic shared memory"),
    ],
)
def test_what_a_card_ends_with_an_error_raises(code, options, words):
    with pytest.raises(KernelError, match=words):
        run(code, **options)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("wgmma.fence.sync.aligned", "wgmma.fence.sync.aligned"),
        ("add.rs.f32 %v, %v, %v", "add.rs.f32"),
        ("mov.u32 %v, %smid", "%smid"),
        ("call.uni malloc, ()", "malloc"),
        ("call.uni forever, ()", "recursion"),
    ],
)
def test_what_cannot_be_executed_is_named_if_a_thread_comes_to_it(code, named):
    declarations = ".func forever() { call.uni forever, (); ret; }"
    assert run(f"setp.gt.u32 %p, %t, 99; @%p {code}; st.global.b32 [%yt], 1", declarations=declarations).all()
    with pytest.raises(CannotExecute, match=named):
        run(code, declarations=declarations)
