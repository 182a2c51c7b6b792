"""One side's timings in pytest-benchmark's JSON format, for the tools that already read it."""

import json
from typing import Any

from harness.model.report import Report


def render(report: Report, side: str) -> str:
    import pytest_benchmark
    from pytest_benchmark.stats import Stats

    benchmarks = []
    for finding in report.findings:
        if not finding.measurement or not finding.measurement.samples.get(side):
            continue
        stats = Stats()
        for seconds in (value for each in finding.measurement.samples[side] for value in each):
            stats.update(seconds)
        param = f"{finding.input_class}-{finding.aspect}-{finding.measurement.metric}"
        entry: dict[str, Any] = {
            "group": finding.op,
            "name": f"{finding.op}[{param}]",
            "fullname": f"{finding.op}[{param}]",
            "params": {
                "workload": finding.input_class,
                "aspect": finding.aspect,
                "metric": finding.measurement.metric,
            },
            "param": param,
            "extra_info": {"op": finding.op},
            "options": {},
            "stats": {**stats.as_dict(), "data": stats.data, "iterations": 1},
        }
        benchmarks.append(entry)
    target = report.old if side == "old" and report.old else report.new
    machine = {
        "python_version": report.run.python,
        "system": report.run.platform,
        "device": report.run.device_name,
    }
    document = {"machine_info": machine, "commit_info": {"id": target.label, "project": target.package}}
    return json.dumps(
        {
            **document,
            "benchmarks": benchmarks,
            "datetime": report.run.started,
            "version": pytest_benchmark.__version__,
        }
    )
