"""The API breaks that the harness and griffe find in real release pairs, and those that only one finds.

    pip install griffe && python -m benchmarks.api_peer

griffe reads source, and names a thing by where it is defined. A break is therefore matched by its last name.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import griffe

from harness.comparison.plan import make_plan
from harness.comparison.run import compare
from harness.model.states import Kind, Status
from harness.project.request import PinnedTarget, Request
from harness.suite.loading import load_suites
from harness.targets.index import Index
from harness.targets.install import install_target
from harness.targets.spec import parse_target
from harness.worker.process import Pool

PAIRS = (
    ("blksprs", "1.8.3", "1.9"),
    ("blksprs", "1.9.3", "1.10"),
    ("blksprs", "1.11", "2.0"),
    ("blksprs", "2.4", "2.5"),
    ("liger-kernel", "0.5.2", "0.5.3"),
    ("liger-kernel", "0.6.3", "0.6.4"),
    ("pytorch-optimizer", "3.8.2", "3.9.0"),
    ("pytorch-optimizer", "3.9.0", "3.10.0"),
    ("accelerated-scan", "0.2.0", "0.3.1"),
    ("torch-optimi", "0.2.1", "0.3.0"),
)
_NO_BREAK = ("ATTRIBUTE_CHANGED_VALUE", "PARAMETER_CHANGED_DEFAULT")
"""Every call still binds. The harness reports another default as `changed`."""


def own_breaks(targets: list[str], pool: Pool) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as out:
        request = Request(
            [PinnedTarget(target) for target in targets], checks=["api"], device="cpu", out=Path(out)
        )
        report = compare(make_plan(request), pool=pool).report
    for text in filter(None, [report.new.broken, *report.notices]):
        print(f"    {text}")
    return {f.op: f.summary for f in report.findings if f.kind is Kind.API and f.status is Status.REGRESSED}


def griffe_breaks(targets: list[str]) -> dict[str, str]:
    releases = [install_target(parse_target(target), load_suites(), Index()) for target in targets]
    old, new = (
        griffe.load(each.module, search_paths=[each.root], allow_inspection=False, resolve_aliases=True)
        for each in releases
    )
    found = {}
    for each in griffe.find_breaking_changes(old, new):
        if each.kind.name not in _NO_BREAK:
            with contextlib.suppress(griffe.AliasResolutionError):
                found[each.obj.path.removesuffix(".__init__")] = str(each.kind.value)
    return found


def _only_in(one: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    names = {path.rpartition(".")[2] for path in other}
    return {path: words for path, words in one.items() if path.rpartition(".")[2] not in names}


def main() -> int:
    with Pool([], "cpu") as pool:
        for package, *versions in PAIRS:
            print(package, " -> ".join(versions), flush=True)
            targets = [f"{package}=={version}" for version in versions]
            own = own_breaks(targets, pool)
            theirs = griffe_breaks(targets)
            print(f"    the harness finds {len(own)}, and griffe {len(theirs)}")
            for who, alone in (("the harness", _only_in(own, theirs)), ("griffe", _only_in(theirs, own))):
                for path, words in alone.items():
                    print(f"    only {who}: {path}: {words}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
