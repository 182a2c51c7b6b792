"""How torch.optim spells the optimizers. Left to itself, it takes the loop on a CPU and foreach on a GPU."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from harness import Binding, lookup

from .running import Call, run_program

fusible = Binding("torch", module="torch")
unfused = Binding("torch", module="torch")

FORM: dict[str, bool] = {}


@fusible.form("loop", cpu_only=False)
@unfused.form("loop", cpu_only=False)
def loop() -> AbstractContextManager[Any]:
    return mock.patch.dict(FORM, foreach=False)


@fusible.form("foreach", cpu_only=False)
@unfused.form("foreach", cpu_only=False)
def foreach() -> AbstractContextManager[Any]:
    return mock.patch.dict(FORM, foreach=True)


@fusible.form("fused", cpu_only=False)
def fused() -> AbstractContextManager[Any]:
    return mock.patch.dict(FORM, fused=True)


@fusible.op("adam")
def adam(**args: Any) -> Call:
    return run_program(lookup("torch.optim.Adam"), keywords=FORM, **args)


@fusible.op("adamw")
def adamw(**args: Any) -> Call:
    return run_program(lookup("torch.optim.AdamW"), keywords=FORM, **args)


@unfused.op("radam")
def radam(**args: Any) -> Call:
    return run_program(
        lookup("torch.optim.RAdam"), keywords=FORM, built_in={"degenerated_to_sgd": True}, **args
    )
