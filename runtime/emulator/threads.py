"""The threads of a batch of blocks, as an instruction with side effects sees them."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..launchers.driver import Dim3
from .copies import Copies
from .instructions.isa import Array
from .memory import Memory
from .races import WARP, RaceDetector, StoreLog
from .traffic import Launch

Site = tuple[int, str]  # an instruction's position and text


class Geometry:
    """Where each thread of `blocks` blocks is, in order. A block's last warp may be short."""

    def __init__(self, blocks: int, shape: Dim3) -> None:
        size = math.prod(shape)
        self.blocks, self.block_size, self.count = blocks, size, blocks * size
        self.thread = np.arange(self.count)
        self.block, within = np.divmod(self.thread, size)
        self.within = within.astype("i2")
        self.lane = within % WARP
        self.warp = self.block * -(-size // WARP) + within // WARP
        z, y, x = np.unravel_index(within, shape[::-1])
        special = {"%tid.x": x, "%tid.y": y, "%tid.z": z, "%laneid": self.lane}
        self.special = {name: values.astype("u4") for name, values in special.items()}

    def lanes_of(self, threads: Array) -> Array:
        """For each warp, a bit for each of its lanes that is among `threads`."""
        weights = 1 << self.lane[threads]
        return np.bincount(self.warp[threads], weights, self.warp[-1] + 1).astype("u4")

    def blocks_of(self, mask: Array) -> Array:
        """For each thread, whether any thread of its block is in `mask`."""
        return np.repeat(mask.reshape(self.blocks, -1).any(axis=1), self.block_size)


geometry = functools.lru_cache(maxsize=32)(Geometry)


def _of_running(name: str) -> Any:
    """A property: the running threads' part of this array of their `Geometry`."""
    return property(lambda threads: getattr(threads.layout, name)[threads.running])


@dataclass(eq=False)
class Threads:
    layout: Geometry
    memories: dict[str, Memory]
    races: RaceDetector
    copies: Copies
    stores: StoreLog
    record: Launch | None
    running: Array | slice = field(default_factory=lambda: slice(None))  # indexes `layout`'s arrays
    site: Site = (0, "")  # of the instruction being run

    ids = _of_running("thread")
    block = _of_running("block")
    within = _of_running("within")
    warp = _of_running("warp")
    lane = _of_running("lane")

    @property
    def are_warps_whole(self) -> bool:
        return np.array_equal(self.warp[::WARP], self.warp[WARP - 1 :: WARP])

    def lanes_among(self, ids: Array) -> Array:
        """For each running thread, the lanes of its warp that are among `ids`."""
        return np.asarray(self.layout.lanes_of(ids)[self.warp])

    def each(self, value: Array) -> Array:
        """`value` with an element for each running thread, even if they all agree."""
        count = self.layout.count if isinstance(self.running, slice) else self.running.size
        return value if value.size == count else value.repeat(count)
