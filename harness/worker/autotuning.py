"""Makes Triton's autotuner repeatable, so that the engine can visit each configuration by design."""

from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from harness.cases.modes import TUNE
from harness.worker.call_trace import TRACE

_tuned_run = Autotuner.run


def install(interpreted: bool) -> None:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if TRACE.config is None and not interpreted:
            TRACE.configs = max(TRACE.configs, len(self.configs))
            return _tuned_run(self, *args, **kwargs)
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        candidates = self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs
        if interpreted:  # Warps and stages mean nothing to the interpreter.
            candidates = list({repr(config.kwargs): config for config in candidates}.values())
        candidates = candidates[::-1]  # Lists tend to end on the largest tile: the fewest programs.
        TRACE.configs = max(TRACE.configs, len(candidates))
        if TRACE.config == TUNE and len(self.configs) > 1:
            _rehearse(self, candidates, args, kwargs)
        first = max(TRACE.config or 0, 0) % len(candidates)
        for config in candidates[first:] + candidates[:first]:
            arguments = {**kwargs, **config.all_kwargs()}
            if config.pre_hook is not None:
                config.pre_hook({**self.nargs, **arguments})
            self.best_config = config
            try:
                return self.fn.run(*args, **arguments)
            except OutOfResources as error:  # The autotuner passes over these too.
                unfit = error
        raise unfit

    Autotuner.run = run


def _rehearse(tuner: Any, candidates: list[Any], args: Any, kwargs: Any) -> None:
    """The side effects of tuning, which a kernel that accumulates must undo with `reset_to_zero`."""
    vars(tuner)["do_bench"] = lambda call, **_: call()
    try:
        for config in candidates[:2]:
            tuner._bench(*args, config=config, **kwargs)
    finally:
        del vars(tuner)["do_bench"]
    tuner.pre_hook({**tuner.nargs, **kwargs, **candidates[0].all_kwargs()}, reset_only=True)
