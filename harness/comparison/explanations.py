"""Gives a run's findings their causes and their reproducers."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Sequence

from harness.checks.numerics.ledger import BUGS
from harness.checks.numerics.run import findings_of
from harness.checks.performance import findings as performance
from harness.checks.performance.sampling import Timed
from harness.comparison.results import Results
from harness.comparison.sides import Sides
from harness.explain.causes import Investigation
from harness.explain.experiments import Subject
from harness.explain.reproducer import reproducer
from harness.report import store
from harness.report.model import Cause, Finding
from harness.worker.process import Pool


def subjects(results: Results, timings: Sequence[Timed]) -> Iterator[Subject]:
    for search in results.searches:
        for finding in (each for each in findings_of(search) if each.status in ("regressed", "fixed")):
            topic, trial = search.ledger.shown[finding.id]
            if not trial.hung:  # Each experiment would wait for it again.
                yield Subject(finding, trial.ran, topic=topic, unsteady=search.ledger.unsteady)
        for finding in (each for each in results.compiled if each.op == search.op.name):
            if finding.status in ("regressed", "improved") and search.largest:
                yield Subject(finding, frozenset(search.ran), compiled=(search.largest, results.architecture))
    for timed in timings:
        ran = frozenset(name for profile in timed.profiles for name in profile["ran"])
        for finding in performance.findings(timed, {}, tf32=False):
            if finding.status in ("regressed", "improved") and finding.measurement:
                yield Subject(finding, ran, timed=timed)


class Explanations:
    def __init__(self, sides: Sides, device: str) -> None:
        self.sides, self.device = sides, device
        self.scripts: dict[str, str] = {}
        """Reproducers, by their path under the report's folder."""
        self._causes: dict[str, list[Cause]] = {}

    def investigate(
        self, found: Sequence[Subject], pool: Pool, deadline: float, progress: Callable[[str], None]
    ) -> None:
        if found:
            old, new = self.sides.releases
            investigation = Investigation(self.sides.suites, pool, old, new, deadline)
            self._causes = investigation.causes  # Filled as it goes, so an interruption keeps what it has.
            investigation.explain(found, progress)

    def of(self, finding: Finding, interpreted: bool = False) -> Finding:
        finding = dataclasses.replace(finding, cause=self._causes.get(finding.id, []))
        if finding.status not in BUGS or not finding.case:
            return finding
        release, suites = self.sides.releases[0 if finding.status == "fixed" else -1], self.sides.suites
        op, package = suites.ops[finding.op], suites.package(release.package)
        # A script from a GPU run must also work for a reader who has none.
        triton = interpreted or (self.device == "cuda" and importlib.util.find_spec("triton") is not None)
        if script := reproducer(op, package, release.module, finding, release.title, triton):
            name = f"{store.REPRODUCERS}/{finding.id.replace('.', '_').replace('-', '_')[:200]}.py"
            self.scripts[name] = script
            return dataclasses.replace(finding, reproducer=name)
        return finding
