"""Finds races. Threads run in lock step and have no caches, so none would show in the results.

Shared memory is watched in *granules*, each as wide as the kernel's narrowest access to it.
"""

import numpy as np

from .errors import Violation, forbid
from .instructions.isa import Array
from .memory import Spans

WARP = 32

# Who has touched a granule since the last barrier is one number, a thread's own or one of these.
_SOME_OF_WARP = 1024  # plus the warp: several of its threads
_SYNCED_WARP = 1056  # plus the warp: threads of it, which have since passed a warp barrier
_SEVERAL, _ATOMICS, _NOBODY = 1088, 1089, 1090

_WARP_OF = np.concatenate([np.arange(1024) // WARP, np.arange(64) % 32, [-1] * 3]).astype("i2")


def _conflicts(earlier: Array, who: Array) -> Array:
    conflicts: Array = (earlier != _NOBODY) & (earlier != who)
    return conflicts & (earlier != _SYNCED_WARP + who // WARP) if conflicts.any() else conflicts


def _add(table: Array, at: Array, who: Array) -> None:
    """Note that `who` touch the granules `at`, which may repeat."""
    earlier = table.take(at)
    table[at] = who
    for other in (table.take(at), earlier):
        if (clash := _conflicts(other, who)).any():
            place, warp = at[clash], who[clash] // WARP
            is_wider = (_WARP_OF.take(other[clash]) != warp) | (table.take(place) == _SEVERAL)
            table[place] = _SOME_OF_WARP + warp
            table[place[is_wider]] = _SEVERAL


class RaceDetector:
    """Who has read and who has written each granule of each block's shared memory."""

    def __init__(self, blocks: int, stride: int, granule: int) -> None:
        self.blocks, self.granule = blocks, granule
        self.writer, self.reader = np.full((2, blocks * stride // granule), _NOBODY, "i2")

    def access(self, kind: str, index: Array, size: int, who: Array) -> None:
        """Threads may store to one place in one instruction; the caller checks that they agree."""
        count = size // self.granule
        for at in [index] if count == 1 else (index * count + i for i in range(count)):
            writer = self.writer.take(at)
            conflicts = _conflicts(writer, who)
            if kind == "atomic":
                conflicts &= writer != _ATOMICS
            forbid(conflicts, _race(kind, "wrote"))
            if kind == "load":
                _add(self.reader, at, who)
                continue
            forbid(_conflicts(self.reader.take(at), who), _race(kind, "read"))
            if kind == "store":
                _add(self.writer, at, who)
            else:
                self.writer[at] = _ATOMICS

    def barrier(self, blocks: Array | slice) -> None:
        for table in self.writer, self.reader:
            table.reshape(self.blocks, -1)[blocks] = _NOBODY

    def warp_barrier(self, block: Array, who: Array) -> None:
        """The threads `who` of `block` pass a barrier, which counts for their whole warps."""
        has_passed = np.zeros((self.blocks, 33), "?")  # the last column is for no warp
        has_passed[block, who // WARP] = True
        for table in self.writer, self.reader:
            rows = table.reshape(self.blocks, -1)
            warp = _WARP_OF.take(rows)
            np.copyto(rows, _SYNCED_WARP + warp, where=np.take_along_axis(has_passed, warp, 1))


def _race(kind: str, earlier: str) -> str:
    return f"shared-memory race: {kind} where another thread {earlier} since the last barrier"


class StoreLog:
    """The global stores of a launch, which a load through the read-only cache might not see."""

    def __init__(self, spans: Spans, is_needed: bool) -> None:
        self._spans, self._is_needed = spans, is_needed
        self._written: dict[int, Array] = {}  # by span, a flag for each byte

    def add(self, address: Array, size: int) -> None:
        if not self._is_needed:
            return
        for span, offset in self._spans.split(address):
            if span not in self._written:
                self._written[span] = np.zeros(self._spans.room(span), "?")
            self._written[span].view(f"V{size}")[offset // size] = b"\1" * size

    def require_untouched(self, address: Array, size: int) -> None:
        if not self._written:
            return
        for span, offset in self._spans.split(address):
            written = self._written.get(span)
            if written is not None and written.reshape(-1, size).take(offset // size, 0).any():
                raise Violation("non-coherent load of what this kernel has written")
