"""Asynchronous copies into shared memory. One arrives only when its thread waits for it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .errors import forbid
from .instructions.isa import Array


class Copy(NamedTuple):
    """What one instruction has started. Each array has an element for each of its threads."""

    threads: Array
    groups: Array  # how many groups the thread had committed by then
    cells: Array  # their places in shared memory, in units as large as the data
    data: Array

    def only(self, chosen: Array) -> "Copy":
        return Copy(*(field[chosen] for field in self))


class Copies:
    """Those of a batch of blocks, whose shared memory has so many `granules`."""

    def __init__(self, threads: int, granules: int, granule: int) -> None:
        self._committed, self._granule = np.zeros(threads, "i4"), granule
        self._is_awaited = np.zeros(granules, "?")
        self._pending: list[Copy] = []

    def _flags(self, size: int) -> Array:
        return self._is_awaited.reshape(-1, size // self._granule)

    def require_arrived(self, index: Array, size: int) -> None:
        if self._pending:
            problem = "shared-memory race: an asynchronous copy has not been waited for"
            forbid(np.asarray(self._flags(size).take(index, axis=0).any(axis=1)), problem)

    def start(self, threads: Array, index: Array, data: Array) -> None:
        self._flags(data.itemsize)[index] = True
        self._pending.append(Copy(threads, self._committed[threads], index, data))

    def commit(self, threads: Array) -> None:
        self._committed[threads] += 1

    def wait(self, threads: Array, spared: int) -> Iterator[Copy]:
        """The copies that now arrive: those of each thread's groups but the latest `spared`."""
        due = np.zeros_like(self._committed)
        due[threads] = self._committed[threads] - spared
        pending, self._pending = self._pending, []
        for copy in pending:
            arrives = copy.groups < due[copy.threads]
            if not arrives.all():
                self._pending.append(copy.only(~arrives))
            if arrives.any():
                self._flags(copy.data.itemsize)[copy.cells[arrives]] = False
                yield copy.only(arrives)
