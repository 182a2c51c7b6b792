"""What launching code does around a kernel that changes no result, and fails without a GPU."""

from typing import Any, NoReturn

import torch

from harness.worker.outcome import Gap


class NeverCompiled:
    """What a launch or a warm-up returns in place of the compiled kernel."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Gap(f"it uses a compiled kernel's `{name}`, which the interpreter lacks; run on a GPU")

    def __getitem__(self, grid: Any) -> NoReturn:
        raise Gap("it launches a compiled kernel, which the interpreter lacks; run on a GPU")


def install() -> None:
    def no_device(self: Any, device: Any) -> None:
        self.idx = self.prev_idx = -1  # torch's own way to say that there is none to switch to.

    torch.cuda.device.__init__ = no_device  # type: ignore[method-assign]
    idle = {torch.cuda: ("set_device", "synchronize"), torch.cuda.nvtx: ("range_push", "range_pop", "mark")}
    for module, names in idle.items():
        for name in names:
            setattr(module, name, lambda *_, **__: None)  # One each, since Dynamo tells them by identity.
