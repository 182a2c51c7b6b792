"""The stage that names the changes which no test and no case has checked."""

import tempfile
from dataclasses import replace
from pathlib import Path

from harness.cases.tensors import input_values
from harness.changes.other_files import FileKind
from harness.common.errors import BrokenRelease
from harness.comparison.stage import Context, Results
from harness.explain.hunks import with_old_file
from harness.trial.execute import WorkerGroup
from harness.trial.record import ran_alike
from harness.worker.messages import RunRequest

_MOST_DATA_FILES = 16
"""Each costs an import of the package. Any further ones stay unchecked."""


def find_unchecked(context: Context, results: Results) -> Results:
    if results.changed is None:
        return results
    data = [each.path for each in results.changed.files if each.kind is FileKind.DATA]
    in_use = [path for path in data[:_MOST_DATA_FILES] if _makes_a_difference(context, results, path)]
    return replace(
        results,
        unchecked=tuple(results.changed.unchecked(results.marks, context.plan.device == "cuda", in_use)),
    )


def _makes_a_difference(context: Context, results: Results, path: str) -> bool:
    """Whether a case that told the releases apart runs otherwise once this one file is put back."""
    cases = [search.differing for search in results.searches if search.differing]
    if not cases:
        return False
    context.progress(f"coverage: {path}")
    old, new = results.releases
    with tempfile.TemporaryDirectory() as folder:
        reverted = with_old_file(old, new, path, Path(folder).resolve())
        context.pool.treat_as(reverted, new)
        # The second copy of the new release is the control, for an op that varies by itself.
        group = WorkerGroup([context.pool.worker(release) for release in (new, new, reverted)])
        try:
            for case in cases:
                first, control, other = group.run(
                    group.sides, RunRequest(case, input_values(case.case()), None)
                )
                if ran_alike(first, control) and not ran_alike(first, other):
                    return True
        except BrokenRelease:
            return False  # That the import needs the file says nothing about what is in it.
        finally:
            for worker in group.workers:
                worker.stop()
    return False
