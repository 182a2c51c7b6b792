"""What `impl` is timed on, beside whom, and how fast it should be."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from harness import Workload
from harness.suite.loading import Suites

BOTH = ("forward", "backward")
MOVES = ("repeat", "repeat_interleave", "split", "merge", "transpose", "to_dense", "to_sparse")
NORM_ELEMENTS = 2**27
# Powers of two, widths of real models, odd ones, and the worst: just past the reach of a plan in `row_plans`.
POWERS_OF_TWO = (1024, 2048, 4096, 8192, 16384)
OTHER_WIDTHS = (768, 769, 3001, 5120, 5121, 10001, 10241, 12288, 12304, 16383)
DENSITIES = (0.5, 0.625, 0.75, 0.875, 1.0)


@dataclass(frozen=True)
class Peer:
    name: str
    target: str
    form: str = ""


BLKSPRS = [Peer(f"blksprs {version}", f"blksprs=={version}") for version in ("1.10.2", "1.11", "2.5")]
LIGER = Peer("liger-kernel 0.8.7", "liger-kernel==0.8.7")
TORCH, DENSE = Peer("torch", "installed"), Peer("torch, dense", "installed")
COMPILED = Peer("torch.compile", "installed", "compiled")
FLEX = Peer("FlexAttention", "installed")
FUSED, FOREACH = Peer("torch, fused", "installed", "fused"), Peer("torch, foreach", "installed", "foreach")


@dataclass(frozen=True)
class Goal:
    op: str
    workload: Workload
    peers: Mapping[Peer, float | None]
    """How many times as fast as each `impl` should be. None is only shown."""
    over_floor: float | None = None
    aspects: Sequence[str] = ("forward",)
    """Their times add up."""
    metric: str = "device_time"
    counts: Mapping[str, int] = field(default_factory=dict)
    """The most that one call may have of each."""
    memory: Mapping[Peer, float] = field(default_factory=dict)
    """How many times each of these peers' peak memory `impl` may take."""


def goals(suites: Suites) -> Iterator[Goal]:
    def own(op: str, name: str) -> Workload:
        return next(workload for workload in suites.ops[op].workloads if workload.name == name)

    shown: dict[Peer, float | None] = dict.fromkeys(BLKSPRS)
    for op in MOVES:
        yield Goal(op, own(op, "large"), shown, 1.1)
        counts = {"launches": 1, "host_syncs": 0}
        yield Goal(op, own(op, "small"), {BLKSPRS[0]: 10}, metric="wall_time", counts=counts)
    yield Goal("repeat", own("repeat", "small, unprepared"), {BLKSPRS[0]: None}, metric="wall_time")
    for aspect in BOTH:
        yield Goal("softmax", own("softmax", "large"), shown, 1.25, [aspect])
    # The 1.x releases refuse bfloat16.
    for dtype, releases in (("float32", BLKSPRS), ("bfloat16", BLKSPRS[2:])):
        for density in DENSITIES:
            params = {"shape": [16, 64, 64], "density": density}
            sparse = dict.fromkeys(releases, 1.5) if density == 0.5 else {}
            over_floor = 2 if (density, dtype) == (0.5, "bfloat16") else None
            workload = Workload(f"{density:.1%} full", params, dtype=dtype)
            yield Goal("matmul", workload, {**sparse, DENSE: None}, over_floor)
    for head in (64, 128):
        for density in (0.06, 0.25, 0.5):
            params = {"shape": [16, 128, 128], "density": density, "width": head // 64}
            workload = Workload(f"heads of {head}, {density:.0%} full", params, dtype="bfloat16")
            peers: dict[Peer, float | None] = {FLEX: 1 / 0.95, BLKSPRS[2]: 3}
            yield Goal("flash_attention", workload, peers, aspects=BOTH, memory={FLEX: 1.25})
    for op in ("rms_norm", "layer_norm"):
        for width in sorted(POWERS_OF_TWO + OTHER_WIDTHS):
            params = {"rows": NORM_ELEMENTS // width, "width": width}
            workload = Workload(f"width {width}", params, dtype="bfloat16")
            if width in POWERS_OF_TWO:
                yield Goal(op, workload, {TORCH: 1, COMPILED: 1, LIGER: 1}, 1.15, BOTH)
            else:
                yield Goal(op, workload, {TORCH: 1}, 1.25, BOTH)
    params = {"batch": 16, "channels": 320, "side": 128, "groups": 32}
    workload = Workload("16 x 320 x 128 x 128", params, dtype="bfloat16")
    yield Goal("group_norm", workload, {TORCH: None, COMPILED: 1}, aspects=BOTH)
    for dtype in ("float32", "float16"):
        for channels, side in ((256, 56), (512, 28), (1024, 14)):
            params = {"batch": 64, "channels": channels, "side": side}
            workload = Workload(f"64 x {channels} x {side} x {side}", params, dtype=dtype)
            yield Goal("inplace_abn", workload, {TORCH: 2, COMPILED: 1}, 1.15, BOTH)
    yield Goal("adamw", own("adamw", "gpt2"), {FUSED: 1, FOREACH: None}, 1.15)
    yield Goal("radam", own("radam", "gpt2"), {FOREACH: 3}, 1.15)
