"""Seeded properties of the engine's own parts."""

import dataclasses
import io
import itertools
import json
import math
import types
import typing
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from rich.console import Console

from harness import Data, Floats, Ints
from harness.cases.case import decode, encode
from harness.checks.performance.statistics import Estimate, Round, paired, unpaired
from harness.common.errors import UsageError
from harness.judge.judgement import Judgement
from harness.judge.status import status
from harness.model.finding import Finding
from harness.model.report import Report, Run, Target
from harness.model.states import Kind, State, Status
from harness.project.config import Config
from harness.project.verdict import concluded
from harness.report import annotations, html, junit, markdown, store, terminal
from harness.report.merging import merged
from harness.targets.spec import Origin, Spec, parse_target

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

pieces = st.sampled_from(
    [*"@:/.=<~![]#; \x00é-", "git", "git+", "git:", "https://", "==", "1", "v", "a", ".whl"]
)


@settings(seeded, max_examples=500)
@given(st.lists(pieces, max_size=8).map("".join) | st.text())
def test_any_text_is_a_target_or_is_refused_with_a_message(text):
    try:
        spec = parse_target(text)
    except UsageError:
        return
    assert spec == parse_target(f" {text}\r\n")
    assert not spec.wanted.startswith("-") and not spec.place.startswith("-")  # git would read a flag.


@seeded
@given(
    st.lists(st.integers(0, 20).map(str), min_size=1, max_size=4).map(".".join),
    st.sampled_from(["", "rc1", "-RC.1", ".post2", ".dev0", "+cu121"]),
    st.sampled_from(["", "v", "V", "toy==", "Toy_Kernels == v"]),
    st.sampled_from(["", ".0"]),
)
def test_every_spelling_of_a_version_asks_for_that_release(numbers, suffix, prefix, zero):
    spec = parse_target(prefix + numbers + zero + suffix)
    known = [Version(numbers + suffix), Version(f"{numbers}.1{suffix}")]
    assert (spec.kind, list(SpecifierSet(spec.wanted).filter(known))) == ("index", known[:1])


@seeded
@given(
    st.sampled_from(["https://host/a.git", "ssh://git@host:22/a/b", "git@host:a.git", "file:///a b/é"]),
    st.text("ab1/._@~", min_size=1),
)
def test_a_git_target_splits_into_its_url_and_its_ref(url, ref):
    assert parse_target(f"git+{url}@{ref}") == Spec(Origin.GIT, wanted=ref, place=url)


shapes = st.lists(st.integers(0, 9), max_size=3)
tensors = st.one_of(
    st.builds(Floats, shapes, mean=st.floats(0.5), dtype=st.sampled_from([None, "float32"])),
    st.builds(Ints, shapes, st.integers(1) | st.just([1, 5]), strided=st.booleans()),
    st.builds(Data, st.lists(st.floats(), max_size=2), shape=st.none() | shapes),
)
arguments = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just("$tuple") | tensors,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text("ab"), inner),
    max_leaves=6,
)


@seeded
@given(arguments)
def test_a_case_keeps_its_types_its_nans_and_its_signed_zeros(value):
    assert repr(decode(json.loads(json.dumps(encode(value), allow_nan=False)))) == repr(value)


def test_the_status_table_has_no_hole():
    failures = [Judgement(State(state)) for state in ("refused", "unsupported", "raised", "crashed", "hung")]
    unjudged = [Judgement(State.GAP), Judgement(State.SKIPPED)]
    right, wrong = Judgement(State.RIGHT, excess=0.2), Judgement(State.WRONG, excess=9)
    every = [right, wrong, *failures, *unjudged]
    for old, new, same_bits in itertools.product([None, *every], every, [False, True]):
        found, pair = status(old, new, same_bits), (old, new)
        assert found not in ("same", "fixed") or new is right, pair
        assert found != "regressed" or new not in (right, *unjudged), pair
        assert found != "pre-existing" or right not in pair, pair
        assert found == "not-checked" or new not in unjudged, pair
        assert found == "regressed" or old is not right or new in (right, *unjudged), pair


@seeded
@given(st.floats(0, 1), st.floats(1, 100, exclude_min=True), st.floats(1, 100))
def test_a_larger_error_is_never_better_news_and_a_regression_undone_is_a_fix(small, large, factor):
    right, wrong = Judgement(State.RIGHT, excess=small), Judgement(State.WRONG, excess=large)
    regressed = status(right, wrong, False) == "regressed"
    assert regressed == (status(wrong, right, False) == "fixed")
    assert not regressed or status(right, Judgement(State.WRONG, excess=large * factor), False) == "regressed"


samples = st.lists(st.floats(1e-6, 1e-3), min_size=5, max_size=5)
factors = st.floats(0.01, 100)


def scaled(values, factor):
    return [value * factor for value in values]


@seeded
@given(st.lists(st.builds(Round, samples, samples, samples), min_size=3, max_size=5), factors, factors)
def test_a_paired_estimate_follows_a_slowdown_and_ignores_the_unit(rounds, unit, slowdown):
    moved = [
        Round(scaled(r.old, unit), scaled(r.new, unit * slowdown), scaled(r.control, unit)) for r in rounds
    ]
    before, after = paired(rounds, 0.01), paired(moved[::-1], 0.01)
    expected = (before.centre + math.log(slowdown), before.half_width, before.noise)
    assert (after.centre, after.half_width, after.noise) == pytest.approx(expected, abs=1e-9)
    assert paired(rounds, 0.001).half_width >= before.half_width >= paired(rounds, 0.01, as_if=12).half_width


@seeded
@given(samples, samples)
def test_swapping_the_releases_mirrors_an_unpaired_estimate(old, new):
    there, back = unpaired(old, new, 0.01), unpaired(new, old, 0.01)
    assert (there.centre, there.half_width) == pytest.approx((-back.centre, back.half_width))


@seeded
@given(st.floats(-1, 1), st.floats(0, 1), st.floats(0, 1), st.floats(0.001, 1))
def test_more_noise_can_only_make_a_verdict_inconclusive(centre, half_width, more, threshold):
    verdict = Estimate(centre, half_width).verdict(threshold)
    assert Estimate(centre, half_width + more).verdict(threshold) in (verdict, "inconclusive")


# The words that renderers look for, and text that is awkward in some format.
words = st.sampled_from(
    ["", " ", "forward", "ordinary", "wrong", "device_time", "launches", "old", "<&\x00\ud800\n%"]
)
numbers = st.floats(allow_nan=False, allow_infinity=False)


def any_value(kind):
    """Anything that the report's schema allows, so that a new field is covered as soon as it is declared."""
    origin, inside = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return st.builds(
            kind, **{name: any_value(hint) for name, hint in typing.get_type_hints(kind).items()}
        )
    if origin is list:
        return st.lists(any_value(inside[0]), max_size=3)
    if origin is dict:
        return st.dictionaries(words, any_value(inside[1]), max_size=2)
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(any_value, inside))
    special = {str: words, float: numbers, typing.Any: words | numbers}
    return special[kind] if kind in special else st.from_type(kind)


@settings(seeded, max_examples=40)
@given(any_value(Report), st.lists(any_value(Finding), min_size=3, max_size=6))
def test_any_report_survives_a_round_trip_and_renders_in_every_format(report, findings):
    report = dataclasses.replace(report, findings=findings)
    assert msgspec.convert(json.loads(store.to_json(report)), Report) == report
    for everything in (False, True):
        terminal.render(report, Console(file=io.StringIO()), Path(), everything)
        assert len(markdown.render(report, everything).encode()) <= markdown.MAX_BYTES
        assert all(
            line.startswith(("::error ", "::warning ", "::notice "))
            for line in annotations.render(report, everything).splitlines()
        )
    assert (
        len(ElementTree.fromstring(junit.render(report).encode()).findall(".//testcase"))
        == len(report.findings) + 1
    )
    html.render(report).encode()


statuses = st.sampled_from(["same", "regressed", "fixed", "not-checked"])


@seeded
@given(
    st.lists(statuses, min_size=1, max_size=6), st.integers(1, 4).flatmap(lambda n: st.permutations(range(n)))
)
def test_shards_in_any_order_merge_to_the_whole_run_and_a_missing_one_is_never_clean(found, order):
    findings = [
        Finding(f"id{n}", Kind.NUMERICS, f"op{n}", "forward", "", Status(each), "", cases=1)
        for n, each in enumerate(found)
    ]

    def report(part, shard):
        run = Run(checks=["numerics"], ops=[finding.op for finding in part], shard=shard)
        return concluded(
            Report(1, "p", "incomplete", part, Target("p", "2"), Target("p", "1"), run), Config()
        )

    shards = [report(findings[k :: len(order)], [k + 1, len(order)]) for k in order]
    whole = concluded(merged(shards), Config())
    assert dataclasses.replace(whole, findings=sorted(whole.findings, key=lambda f: f.id)) == report(
        findings, []
    )
    assert len(shards) == 1 or concluded(merged(shards[1:]), Config()).verdict != "clean"
