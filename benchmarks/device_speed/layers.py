"""Runs one layer forward and backward, twice, and prints the second run's processor time.

    python layers.py LAYER

It imports nothing of this checkout, since a peer runs it too.
"""

import importlib
import resource
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F


def cross_entropy(device: str) -> Callable[[], None]:
    function = importlib.import_module("liger_kernel.ops.cross_entropy").LigerCrossEntropyFunction
    logits = torch.randn(512, 4096, device=device, requires_grad=True)
    labels = torch.randint(4096, (512,), device=device)
    return lambda: (2 * function.apply(logits.clone(), labels, None)[0]).backward()


def gated_delta_rule(device: str) -> Callable[[], None]:
    function = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    q, k, v = (torch.randn(2, 512, 4, 64, device=device, dtype=torch.float16) for _ in range(3))
    gate, beta = (torch.randn(2, 512, 4, device=device) for _ in range(2))
    inputs = [F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, F.logsigmoid(gate), beta.sigmoid().half()]
    leaves = [each.requires_grad_() for each in inputs]
    return lambda: function(*leaves)[0].backward(v.detach())


def one_configuration() -> None:
    """Every engine runs the same tiles, and none spends time on tuning."""
    from triton.runtime.autotuner import Autotuner

    stock = Autotuner.__init__

    def first_only(tuner: Autotuner, *args: object, **kwargs: object) -> None:
        stock(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:1]

    Autotuner.__init__ = first_only


if __name__ == "__main__":
    (layer,) = sys.argv[1:]
    torch.set_num_threads(1)
    one_configuration()
    run = globals()[layer]("cuda")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run()
    started = time.process_time()
    run()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"measured {time.process_time() - started} {grown / 1024}")
