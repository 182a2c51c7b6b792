"""Makes Triton's benchmark helpers cheap, since a time on the CPU says nothing about a GPU."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import triton.testing

from harness.device.faults import CannotExecute
from harness.device.monitor import Monitor

_SECONDS_OF_A_CELL = 3.0
_SECONDS_OF_A_TABLE = 1.0
_SECONDS_IN_ALL = 20.0


def install(monitor: Monitor) -> None:
    def do_bench(fn: Callable[[], Any], *_: Any, quantiles: Any = None, **options: Any) -> Any:
        monitor.timed()
        started = time.perf_counter()
        fn()
        torch.cuda.synchronize()
        milliseconds = 1e3 * (time.perf_counter() - started)
        if quantiles is not None and len(quantiles) > 1:
            return [milliseconds] * len(quantiles)
        return [milliseconds] if quantiles is None and options.get("return_mode") == "all" else milliseconds

    triton.testing.do_bench = triton.testing.do_bench_cudagraph = do_bench
    _shorten_tables(monitor)


def _shorten_tables(monitor: Monitor) -> None:
    """`perf_report` measures the first row of a table, and further ones for a second. The rest are NaN."""
    stock = triton.testing.Mark._run
    seconds_left = _SECONDS_IN_ALL

    def run(mark: Any, bench: Any, *args: Any, **kwargs: Any) -> Any:
        measure = mark.fn
        started = time.monotonic()
        calls = 0

        def cell(**arguments: Any) -> Any:
            nonlocal calls, seconds_left
            calls += 1
            began = time.monotonic()
            is_late = calls > len(bench.line_vals) and began > started + _SECONDS_OF_A_TABLE
            if is_late or seconds_left <= 0:
                return math.nan
            # A kernel stops once no work is left.
            alarm = threading.Timer(_SECONDS_OF_A_CELL, setattr, (monitor, "work_left", -math.inf))
            alarm.start()
            try:
                return measure(**arguments)
            except CannotExecute:
                return math.nan
            finally:
                alarm.cancel()
                alarm.join()
                monitor.work_left = math.inf
                seconds_left -= time.monotonic() - began

        monitor.timed()
        mark.fn = cell
        try:
            return stock(mark, bench, *args, **kwargs)
        finally:
            mark.fn = measure

    triton.testing.Mark._run = run
