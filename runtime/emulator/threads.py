"""The threads of a batch of blocks, as an instruction with side effects sees them."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from ..launchers.driver import Dim3
from .instructions.isa import Array
from .memory import Memory
from .races import WARP, RaceDetector, StoreLog
from .traffic import Launch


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


@dataclass(eq=False)
class Threads:
    layout: Geometry
    memories: dict[str, Memory]
    races: RaceDetector
    stores: StoreLog
    record: Launch | None
    running: Array | slice = field(default_factory=lambda: slice(None))  # indexes `layout`'s arrays
    site: tuple[int, str] = (0, "")  # the position and text of the instruction being run

    @property
    def are_all_running(self) -> bool:
        return isinstance(self.running, slice)

    @property
    def are_warps_whole(self) -> bool:
        warp = self.layout.warp[self.running]
        return np.array_equal(warp[::WARP], warp[WARP - 1 :: WARP])

    @property
    def ids(self) -> Array:
        return self.layout.thread[self.running]

    def each(self, value: Array) -> Array:
        """`value` with an element for each running thread, even if they all agree."""
        count = self.layout.count if isinstance(self.running, slice) else self.running.size
        return value if value.size == count else value.repeat(count)
