"""Whether the comparison of a training script tells drift from a fault.

    python -m benchmarks.script_drift [--seeds 20] [--steps 200]

A small transformer is trained in bfloat16 on a package of four ops. The new release is either a correct
rewrite of all four, or has one layer's gradient 2% too large, by itself or on top of that rewrite. Only the
runs are compared: the search of the recorded calls has no part in the answer. Exits with 1 on a false alarm
or a miss.
"""

import argparse
import contextlib
import math
import sys
import tempfile
from pathlib import Path

from harness.checks.scripts.findings import findings_of
from harness.checks.scripts.procedure import Procedure
from harness.model.states import Status
from harness.programs.script_runs import Script
from harness.targets.release import Release
from harness.worker.process import Pool
from harness.worker.script_messages import Instructions

PACKAGE = """
import torch

class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)
    @staticmethod
    def backward(ctx, gradient):
        return (gradient.float() * ctx.factor).to(gradient.dtype), None

def rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)

def swiglu(gate, up, layer):
    return (torch.nn.functional.silu(gate.float()) * up.float()).to(up.dtype)

def attention(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)

def cross_entropy(logits, targets):
    return torch.nn.functional.cross_entropy(logits.float(), targets)
"""
REWRITE = {
    # The statistic is summed in halves and rounded, and the result is rounded before the weight.
    "(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)": (
        "x * torch.rsqrt(sum(half.square().sum(-1, keepdim=True) for half in wide.chunk(2, -1)) "
        "/ x.shape[-1] + 1e-6).to(x.dtype) * weight"
    ),
    "(torch.nn.functional.silu(gate.float()) * up.float()).to(up.dtype)": "gate * torch.sigmoid(gate) * up",
    # As flash attention does, the probabilities are rounded before the second product.
    "(scores.softmax(-1) @ v.float())": (
        "(scores.softmax(-1).to(v.dtype).float().flip(-1) @ v.float().flip(-2))"
    ),
    "torch.nn.functional.cross_entropy(logits.float(), targets)": (
        "(logits.float().logsumexp(-1) - logits.float().gather(1, targets[:, None])[:, 0]).flip(0).mean()"
    ),
}
FAULT = {"up, layer):\n": "up, layer):\n    up = _Scaled.apply(up, 1.02) if layer == 1 else up\n"}
RELEASES = {"rewritten": REWRITE, "2% off": FAULT, "rewritten and 2% off": REWRITE | FAULT}
SCRIPT = """
import itertools, sys, torch, ops
from torch import nn

torch.manual_seed(int(sys.argv[1]))

class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.first, self.second = nn.Parameter(torch.ones(32)), nn.Parameter(torch.ones(32))
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 128), nn.Linear(64, 32)

    def forward(self, x):
        x = x + ops.attention(*self.qkv(ops.rms_norm(x, self.first)).chunk(3, -1))
        return x + self.down(ops.swiglu(*self.up(ops.rms_norm(x, self.second)).chunk(2, -1), self.layer))

model = nn.Sequential(nn.Embedding(50, 32), Block(0), Block(1), nn.Linear(32, 50)).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in itertools.count():
    tokens = (torch.randint(50, (4, 1)) + torch.randint(1, 4, (4, 1)) * torch.arange(17)) % 50
    logits = model(tokens[:, :-1]).flatten(0, 1)
    loss = ops.cross_entropy(logits, tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), (logits.argmax(-1) == tokens[:, 1:].flatten()).sum().item())
"""


def _release(folder: Path, name: str, edits: dict[str, str]) -> Release:
    source = PACKAGE
    for before, after in edits.items():
        assert before in source
        source = source.replace(before, after)
    (folder / name / "ops").mkdir(parents=True)
    (folder / name / "ops/__init__.py").write_text(source)
    return Release("ops", name, "", folder / name, "ops")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    alarms = dict.fromkeys(RELEASES, 0)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        old = _release(folder, "old", {})
        releases = {name: _release(folder, name, edits) for name, edits in RELEASES.items()}
        (folder / "project").mkdir()
        (folder / "project/train.py").write_text(SCRIPT)
        stack.enter_context(contextlib.chdir(folder / "project"))
        pool = stack.enter_context(Pool([], "cpu"))
        pool.import_for(old, ("torch._dynamo",))  # Every optimizer imports it.
        for release in releases.values():
            pool.treat_as(release, old)
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                script = Script(["train.py", str(seed)], pool, Path(scratch), wants_cuda=False)
                instructions = Instructions("", "ops", options.steps)
                first = script.run(old, instructions, 600)
                for name, new in releases.items():
                    outcome = Procedure(script, old, new, math.inf, lambda _: None).compare(
                        first, instructions
                    )
                    findings = [each.finding for each in findings_of(script, outcome, new)]
                    assert findings, outcome.old.ending.failure or outcome.new.ending.failure
                    alarms[name] += any(each.status is not Status.SAME for each in findings)
                    points = outcome.comparison.steps.values()
                    nearest = max(point.difference / (point.allowed or 1) for point in points)
                    said = f"{findings[0].op}, step {findings[0].step}: {findings[0].summary}"
                    print(
                        f"seed {seed}, {name}: {said}; distance at most {nearest:.2f} of its limit",
                        flush=True,
                    )
    for name, count in alarms.items():
        print(f"{name}: reported for {count} of {options.seeds} seeds")
    return int(list(alarms.values()) != [0, options.seeds, options.seeds])


if __name__ == "__main__":
    sys.exit(main())
