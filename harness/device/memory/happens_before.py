"""Vector clocks: what each program knows, through atomics, to have happened in the others."""

from collections import defaultdict

import numpy as np

from harness.device.numbers import Array


class Clocks:
    """A clock holds, for each watched program, the time of its latest access that is known to be done.

    A clock is never changed, so programs and addresses can share one.
    """

    def __init__(self, watched: Array) -> None:
        self._watched = watched
        self._index = {program: index for index, program in enumerate(watched.tolist())}
        self._nothing = np.full(len(watched), -1, np.int32)
        self._published: dict[int, Array] = {}
        """By address."""
        self._known: dict[int, Array] = {}
        self._acquired: dict[int, dict[int, Array]] = defaultdict(dict)
        """By program, the clocks that it has not merged yet. One that spins only needs the last of each."""

    def acquire(self, program: int, address: int) -> None:
        if address in self._published:
            self._acquired[program][address] = self._published[address]

    def release(self, program: int, address: int, time: int) -> None:
        clock = np.maximum(self._clock(program), self._published.get(address, self._nothing))
        if program in self._index:
            clock[self._index[program]] = time
        self._published[address] = clock

    def known_to(self, program: int, others: Array) -> Array:
        return self._clock(program)[np.searchsorted(self._watched, others)]

    def _clock(self, program: int) -> Array:
        clock = self._known.get(program, self._nothing)
        for acquired in self._acquired.pop(program, {}).values():
            clock = acquired if clock is self._nothing else np.maximum(clock, acquired)
        self._known[program] = clock
        return clock
