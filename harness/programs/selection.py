"""Runs the tests that a change can reach, with the base's results from the cache where it has them.

The source decides first (`reach.py`). Where it cannot, the code that a test ran on the base does: a test that
ran nothing affected there does the same on the new release. The cache never decides that a test regressed, or
that a failure is old. Those tests run on the base again.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import msgspec

from harness.changes.impact import Impact
from harness.programs.base_cache import BaseCache, FileResults, Part
from harness.programs.pytest_run import TestRun, run_together
from harness.programs.reach import Reachability
from harness.recording import merging
from harness.recording.model import Recording
from harness.worker.messages import TestEvent, TestState

_VERDICTS = (TestState.PASSED, TestState.FAILED)


class StaleCache(Exception):
    """A test ended otherwise on the base than the cache says, as one does that needs the tests before it."""


def place_of(test: str, root: str) -> tuple[str, str]:
    """A node id's file, from the current folder, and its top-level function or class."""
    file, _, rest = test.partition("::")
    return os.path.normpath(os.path.join(root, file)), re.split(r"::|\[", rest)[0]


class Selection:
    def __init__(
        self, reach: dict[Path, dict[str, Reachability]], impact: Impact | None, cache: BaseCache | None
    ) -> None:
        self._reach = {os.path.relpath(file): dict(names) for file, names in reach.items()}
        self._impact = impact
        self._cache = cache
        self._digests = {os.path.relpath(file): cache.digest_of(file) for file in reach} if cache else {}
        self.left_out: dict[str, dict[str, int]] = {}
        """By file, the functions and classes that were not run, each with its number of test functions."""
        self._cached: dict[str, TestEvent] = {}
        self._recorded: list[Part] = []

    @property
    def reused(self) -> int:
        return sum(event.state in _VERDICTS for event in self._cached.values())

    @property
    def unreached(self) -> dict[str, list[str]]:
        return {file: sorted(names.keys() - self._needed(file)) for file, names in self._reach.items()}

    def run(self, old: TestRun, new: TestRun, recording: Recording) -> None:
        """The old release's calls are added to `recording`."""
        self._run_files(self._reach.keys(), old, new, recording)
        doubtful = self._in_doubt(old, new)
        for file in doubtful:
            self._reach[file] = dict.fromkeys(self._reach[file], Reachability.DIRECT)
        if doubtful:
            self._run_files(doubtful, old, new, recording)

    def fill(self, old: TestRun, recording: Recording) -> bool:
        """Runs what the cache lacks. False if the results could not be kept."""
        missing = self._reach.keys() - self._load(self._reach.keys(), old)
        if not missing:
            return True
        self._limit(old, missing)
        old.choose(traces=True)
        old.run(recording=recording)
        return self._save(missing, old, recording)

    def confirm(self, old: TestRun, new: TestRun) -> None:
        """Raises `StaleCache`."""
        doubtful = [
            test
            for test, event in self._cached.items()
            if event.state in _VERDICTS and new.state(test) not in (TestState.PASSED, TestState.LEFT_OUT)
        ]
        passed = [test for test in doubtful if self._cached[test].state is TestState.PASSED]
        checked = {*old.some_of_each(passed), *set(doubtful).difference(passed)}
        if checked:
            old.run(only=sorted(checked))
        if any(
            old.state(test) in _VERDICTS and old.state(test) is not self._cached[test].state
            for test in doubtful
        ):
            assert self._cache
            self._cache.discard()
            raise StaleCache

    def cached_recordings(self) -> list[tuple[Recording, bool]]:
        """Each with whether the tests that made it are all still the same."""
        return [
            (part.recording, all(self._digests.get(file) == each.digest for file, each in part.files.items()))
            for part in self._recorded
        ]

    def _needed(self, file: str) -> set[str]:
        return {name for name, reach in self._reach[file].items() if reach}

    def _run_files(self, files: Collection[str], old: TestRun, new: TestRun, recording: Recording) -> None:
        missing = set(files) - self._load(files, old)
        needs_old = not self._recorded or any(map(self._needed, missing))
        made = Recording(recording.package, recording.module)
        self._limit(old, missing)
        can_trace = old.worker.pool.device == "cpu"  # A trace has the kernels that the emulator ran.
        old.choose(traces=can_trace)
        needs_trace = can_trace and any(
            Reachability.UNKNOWN in self._reach[each].values() for each in missing
        )
        # Two sides that each chose their tests by cost would then have to run each other's too.
        is_old_first = needs_old and (needs_trace or old.request.saves_time)
        if is_old_first:
            old.run(recording=made, share=0.5)
            self._save(missing, old, made)
            self._learn(old.events.values(), old.root)
        self._limit(new, files)
        too_costly = {test: event for test, event in old.events.items() if event.state is TestState.LEFT_OUT}
        passed = [test for test, event in old.events.items() if event.state is TestState.PASSED]
        new.choose(required=passed, skip=[*new.request.skip, *too_costly])
        run_together([(old, made), (new, None)] if needs_old and not is_old_first else [(new, None)])
        new.events = {test: event for test, event in too_costly.items() if test in new.collected} | new.events
        if needs_old and not is_old_first:
            self._save(missing, old, made)
        merging.add(recording, made)
        self.left_out = {
            file: {name: count for name, count in names.items() if not self._reach[file][name]}
            for file, names in new.unreached.items()
        }
        for run in (old, new):
            run.choose(unreached=self.unreached, skip=[], required=[], traces=False)
        named = new.collected.keys()  # Those that the command line names run in any case.
        old.forget(
            [test for test in old.collected if self._is_unreached(test, old.root) and test not in named]
        )
        self._cached = {test: event for test, event in self._cached.items() if test in old.events}

    def _limit(self, run: TestRun, files: Collection[str]) -> None:
        """To the needed tests of these files, those that name the change first."""
        unreached = {
            file: names if file in files else sorted(self._reach[file])
            for file, names in self.unreached.items()
        }
        skip = [test for test in run.collected if place_of(test, run.root)[0] not in files]
        first = [file for file in files if Reachability.DIRECT in self._reach[file].values()]
        run.choose(unreached=unreached, skip=skip, first_files=first)

    def _is_unreached(self, test: str, root: str) -> bool:
        file, name = place_of(test, root)
        return self._reach.get(file, {}).get(name) is Reachability.NONE

    def _learn(self, events: Iterable[TestEvent], root: str) -> None:
        """A trace settles what the source left unknown, and overrules it where it shows reached code."""
        traces: dict[tuple[str, str], list[list[str] | None]] = defaultdict(list)
        for event in events:
            if event.state is not TestState.LEFT_OUT:
                traces[place_of(event.test, root)].append(event.ran)
        for (file, name), each in traces.items():
            reach = self._reach.get(file, {}).get(name)
            if self._impact is None or reach is None:
                continue
            ran = {function for functions in each for function in functions or ()}
            if ran and not self._impact.misses(ran):
                self._reach[file][name] = Reachability.DIRECT
            elif reach is Reachability.UNKNOWN:
                self._reach[file][name] = Reachability.POSSIBLE if None in each else Reachability.NONE

    def _load(self, files: Collection[str], old: TestRun) -> set[str]:
        """Gives `old` the results of the files that the cache can answer for, and returns those files."""
        found: set[str] = set()
        for part in self._cache.parts() if self._cache else ():
            usable = {
                file: results
                for file, results in part.files.items()
                if file in files and file not in found and results.digest == self._digests[file]
                if self._needed(file).isdisjoint(results.left_out)
            }
            for results in usable.values():
                self._learn(results.events, part.root)
                events = {event.test: event for event in results.events}
                old.restore(part.root, results.collected, events)
                self._cached |= events
            if usable and part not in self._recorded:
                self._recorded.append(part)
            found |= usable.keys()
        return found

    def _save(self, files: Collection[str], old: TestRun, recording: Recording) -> bool:
        if self._cache is None or old.problem or old.is_late:
            return False
        results = {file: FileResults(self._digests[file]) for file in files}
        for test in dict.fromkeys([*old.collected, *old.events]):
            file, _ = place_of(test, old.root)
            if file not in self._reach:
                return False  # A doctest, or a folder that was not collected.
            if file in results and test in old.collected:
                results[file].collected[test] = old.collected[test]
            if file in results and test in old.events and old.state(test) is not TestState.LEFT_OUT:
                results[file].events.append(old.events[test])
        for file, each in results.items():
            each.left_out = list(old.unreached.get(file, ()))
        return self._cache.add(Part(old.root, results, recording))

    def _in_doubt(self, old: TestRun, new: TestRun) -> set[str]:
        """The files in which tests were left out, and something failed that may have to do with that.

        A file that is no longer collected takes all of its tests with it. A test that fails on both releases
        may need one that was left out before it.
        """
        partly_run = {file for file, names in self.unreached.items() if names}
        if new.problem:
            return set() if old.problem else partly_run
        found = set()
        for test, event in new.events.items():
            file, _ = place_of(test, new.root)
            if test not in new.collected and old.state(test) is not event.state:
                found |= {each for each in partly_run if file == os.curdir or Path(each).is_relative_to(file)}
            elif (
                event.state is TestState.FAILED and old.state(test) is event.state and self.left_out.get(file)
            ):
                found.add(file)
        return found


def without_unreached_calls(recording: Recording, impact: Impact) -> Recording:
    """Only the calls of the ops that the change can reach."""
    names = impact.names.union(name for _, name in impact.imported_names)

    def is_reached(op: str, args: str, ran: Sequence[str]) -> bool:
        is_named = not names.isdisjoint([*op.split("."), *re.findall(r"\.(\w+)", args)])
        return is_named or (bool(ran) and not impact.misses(ran))

    ops = {call.op for call in recording.calls if is_reached(call.op, call.args, call.ran)}
    calls = [call for call in recording.calls if call.op in ops]
    digests = {word for call in calls for word in re.findall(r"\w+", call.args)}
    return msgspec.structs.replace(
        recording,
        calls=calls,
        samples=[each for each in recording.samples if each.digest in digests],
        unrecorded=[each for each in recording.unrecorded if is_reached(each.op, "", ())],
    )
