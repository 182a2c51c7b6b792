"""A pytest plugin that keeps a project's own options, but for those that cannot work in a comparison."""

import os
import shlex
from collections.abc import Generator
from typing import Any

import pytest

_OVERRIDES: dict[str, object] = {
    # Every test must have a result on both sides.
    "maxfail": 0, "stepwise": False, "stepwise_skip": False, "usepdb": False, "trace": False,
    # Other processes would not have the release, and another tracer would replace ours.
    "numprocesses": 0, "dist": "no", "tx": [], "looponfail": False, "forked": False, "cov_source": [],
    # The worker has its device already.
    "emulate_gpu": None,
    # Both sides run at once, in the same order, and leave the checkout as it was.
    "randomly_seed": 0, "basetemp": None, "xmlpath": None, "htmlpath": None, "log_file": os.devnull,
}  # fmt: skip
"""By the names under which pytest and its common plugins store them."""


class ProjectOptions:
    def __init__(self, is_emulated: bool) -> None:
        # A time limit that suits a GPU would fail tests at random on the CPU device.
        self._overrides = _OVERRIDES | ({"timeout": 0} if is_emulated else {})
        self.dropped: list[str] = []
        """The options in `addopts` that belong to plugins which are not installed."""

    def pytest_addoption(self, parser: Any) -> None:
        parser.addini("cache_dir", "It is always given, and the project may have turned its plugin off.")

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: Any, parser: Any, args: list[str]
    ) -> Generator[None]:
        self._override(early_config.known_args_namespace)
        yield
        # By now the project's conftest.py has added its own options.
        count = len(early_config.getini("addopts")) + len(shlex.split(os.environ.get("PYTEST_ADDOPTS", "")))
        _, unknown = parser.parse_known_and_unknown_args(args[:count])
        kept = []
        takes_value = False
        for word in args[:count]:
            is_flag = word.startswith("-")
            if is_flag and word in unknown:
                self.dropped.append(word)
            elif is_flag or not takes_value:
                kept.append(word)
            takes_value = is_flag and word in unknown and "=" not in word
        args[:count] = kept
        if self.dropped:  # The missing plugins' markers and settings are unknown too.
            args[:] = [
                word for word in args if word not in ("--strict", "--strict-markers", "--strict-config")
            ]
            self._overrides |= dict.fromkeys(("strict", "strict_markers", "strict_config"), False)
            self._override(early_config.known_args_namespace)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, Any]:
        self._override(config.option)
        return (yield)

    def _override(self, options: Any) -> None:
        vars(options).update(
            {name: value for name, value in self._overrides.items() if hasattr(options, name)}
        )
