"""A pytest plugin that does not collect the tests which a change cannot reach.

Their files are still imported, so an import that breaks is seen, and the other tests run after the same
imports. What is saved is making an item for each parameter set, of which there may be hundreds of thousands.
"""

import os
import re
import unittest
from typing import Any

import pytest

from harness.worker.messages import RunTests


class UnreachedTests:
    def __init__(self, request: RunTests) -> None:
        self._folder = folder = request.folder
        # pytest refuses a node id that it does not collect.
        self._named_by_id = {
            os.path.relpath(os.path.join(folder, each.partition("::")[0]), folder)
            for each in request.arguments
            if "::" in each
        }
        self._names = {file: set(each) for file, each in request.unreached.items()}
        self._wanted = {re.split(r"::|\[", each)[1] for each in request.only or () if "::" in each}
        """If only some tests are to run: their functions and classes."""
        self.unreached: dict[str, dict[str, int]] = {}
        """Those that were tests, each with its number of test functions."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> list[Any] | None:
        if not isinstance(collector, pytest.Module):
            return None
        file = os.path.relpath(collector.path, self._folder)
        is_unreached = name in self._names.get(file, ()) or (self._wanted and name not in self._wanted)
        if not is_unreached or file in self._named_by_id:
            return None
        if not isinstance(obj, type):
            count = int(collector.istestfunction(obj, name))
        elif collector.istestclass(obj, name) or issubclass(obj, unittest.TestCase):
            count = sum(collector.funcnamefilter(each) for each in dir(obj))
        else:
            count = 0
        if not count:
            return None
        self.unreached.setdefault(file, {})[name] = count
        return []
