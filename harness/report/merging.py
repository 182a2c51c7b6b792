"""Joins the shards of one run."""

import dataclasses
from collections.abc import Sequence

from harness.common.errors import UsageError
from harness.model.report import Report, Unchecked


def _identity(report: Report) -> tuple[object, ...]:
    sides = [
        side and (side.package, side.label, side.version, side.fingerprint)
        for side in (report.old, report.new)
    ]
    return (
        *sides,
        report.run.seed,
        report.run.cases,
        report.run.device,
        report.run.checks,
        report.run.shard[1:],
    )


def _unchecked_in_all(shards: Sequence[Report]) -> list[Unchecked]:
    """Line 0 stands for a whole file."""
    missed = [
        {(each.file, line) for each in shard.unchecked for line in each.lines or [0]} for shard in shards
    ]
    common = set.intersection(*missed)
    entries = (
        dataclasses.replace(each, lines=[line for line in each.lines if (each.file, line) in common])
        for each in shards[0].unchecked
    )
    return [each for each in entries if each.lines or (each.file, 0) in common]


def merged(shards: Sequence[Report]) -> Report:
    """Its verdict is still to be concluded."""
    if not all(len(shard.run.shard) == 2 for shard in shards):
        raise UsageError("Only reports that were made with --shard K/N can be merged.")
    if any(_identity(shard) != _identity(shards[0]) for shard in shards):
        raise UsageError(
            "These shards are of different runs: their code, seed, cases, checks, device or N differ."
        )
    shards = sorted(shards, key=lambda shard: shard.run.shard)
    numbers = [shard.run.shard[0] for shard in shards]
    first = shards[0]
    if len(set(numbers)) < len(numbers):
        raise UsageError("A shard was given twice. Give each of them once.")
    total = first.run.shard[1]
    missing = [
        f"Shard {k} of {total} is missing." for k in range(1, min(total, 10_000) + 1) if k not in numbers
    ]
    shims = list(dict.fromkeys(shim for shard in shards for shim in shard.new.shims))
    ops = sorted(op for shard in shards for op in shard.run.ops)
    seconds = max(shard.run.seconds for shard in shards)
    return dataclasses.replace(
        first,
        new=dataclasses.replace(first.new, shims=shims, broken=max(shard.new.broken for shard in shards)),
        run=dataclasses.replace(
            first.run, shard=[], ops=ops, seconds=seconds, reused=sum(s.run.reused for s in shards)
        ),
        findings=list({finding.id: finding for shard in shards for finding in shard.findings}.values()),
        notices=list(dict.fromkeys(notice for shard in shards for notice in shard.notices)),
        unchanged=sorted(op for shard in shards for op in shard.unchanged),
        unchecked=_unchecked_in_all(shards),
        reaches_nothing=all(shard.reaches_nothing for shard in shards),
        unfinished=[*missing, *dict.fromkeys(text for shard in shards for text in shard.unfinished)],
    )
