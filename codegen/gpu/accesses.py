"""What a nest's accesses to global memory allow: vectors, and starting at a sector."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...dialects import sizes
from ...dialects.machines.gpus import SECTOR_BYTES, VECTOR_BYTES
from ...dialects.sizes import Size
from ..emitter.scope import is_alike_in_lanes
from ..nests.nest import PART, Axis, Buffer, Nest, Scalar, walk
from ..schedules import Tiling

MOST_LANES = 8  # a thread writes at most one byte of a packed mask


@dataclass
class Assumptions:
    """What a kernel takes for granted, for its launch to check."""

    zeros: dict[Size, None] = field(default_factory=dict)
    aligned: set[Buffer] = field(default_factory=set)

    def assume_zero(self, exprs: Iterable[Size]) -> None:
        self.zeros.update((expr, None) for expr in exprs if expr != 0)


class Access(NamedTuple):
    buffer: Buffer
    offset: Size
    guard: Scalar | None


class Skew(NamedTuple):
    """Threads start a little before their row, so that a warp's accesses begin at a sector."""

    start: Size  # the offset of the row in the main operand
    period: int  # vectors in a sector


def counts(nest: Nest, axes: Iterable[Axis], width: int) -> list[Size]:
    """The extents of `axes`, with the nest's last one counted in whole vectors."""
    return [axis.extent // width if axis is nest.axes[-1] else axis.extent for axis in axes]


def remainders(nest: Nest, offset: Size, lane: str | None, width: int) -> list[Size] | None:
    """The sizes that must be 0 for every vector at `offset` to be aligned; None if one is not.

    Vectors lie along the axis `lane`, and start at multiples of their `width`.
    """
    indices = {PART, *nest.lookups, *(axis.name for axis in nest.axes)}
    found = [
        sizes.mod(step, width)
        for part, step in sizes.coefficients(offset, indices).items()
        if step != 1 or part == 1 or sizes.as_symbol(part) != lane
    ]
    return None if any(map(nest.estimate, found)) else found


def large_accesses(nest: Nest) -> list[Access]:
    """Those that move along the last axis, in the operands that make most of the traffic."""
    found = [Access(s.data, s.exprs[0], s.guard) for s in nest.scalars() if s.kind == "load"]
    stores = (store for store in nest.stores if not store.per_row and store.combine != "bit")
    found += [Access(store.buffer, store.offset, None) for store in stores]
    last = nest.axes[-1].name
    moving = [a for a in found if last in sizes.symbols(a.offset) or _is_gathered(nest, a.offset)]
    longest = max((nest.estimate(access.buffer.span) for access in moving), default=0)
    enough = min(longest, nest.estimate(nest.volume())) // 4
    return [access for access in moving if nest.estimate(access.buffer.span) >= enough]


def _is_gathered(nest: Nest, offset: Size) -> bool:
    return nest.is_looked_up_along(offset, nest.axes[-1].name)


def widest_vectors(nest: Nest, tiling: Tiling | None) -> int:
    """Every large access must be able to use them, or they would spread a warp's accesses out."""
    for store in nest.stores:
        if (store.combine == "add" and nest.having("split")) or _is_gathered(nest, store.offset):
            return 1
    element_bytes = max((a.buffer.dtype.bytes for a in large_accesses(nest)), default=4)
    width = min(VECTOR_BYTES // element_bytes, MOST_LANES)
    while width > 1 and vector_conditions(nest, tiling, width) is None:
        width //= 2
    return width


def vector_conditions(nest: Nest, tiling: Tiling | None, width: int) -> list[Size] | None:
    """The sizes that must be 0 for the nest to use vectors of `width`; None if it cannot."""
    accesses, last = large_accesses(nest), nest.axes[-1]
    lanes = {(s.data, s.exprs[0]): tiling.across.name for s in tiling.loads} if tiling else {}
    needed = []
    for buffer, offset, _ in accesses:
        lane = lanes.get((buffer, offset), last.name)
        if sizes.slope(offset, lane) != 1 or _is_gathered(nest, offset):
            return None
        needed.append(remainders(nest, offset, lane, width))
    has_tail = len(nest.axes) == 1 and not nest.reductions and not nest.packs_bits
    if not has_tail:
        needed.append(remainders(nest, last.extent, None, width))
    if tiling:
        needed.append(remainders(nest, tiling.across.extent, None, width))
    guards = walk(access.guard for access in accesses if access.guard)
    bounds = [s for s in guards if s.kind == "within" and last.name in s.axes]
    if None in needed or not all(is_alike_in_lanes(s, last.name, width) for s in bounds):
        return None
    return [remainder for found in needed for remainder in found or ()]


def skew_of(nest: Nest, width: int) -> Skew | None:
    """None if rows start at a sector anyway, or if threads cannot start before theirs."""
    last, accesses = nest.axes[-1], large_accesses(nest)
    if not accesses or nest.packs_bits:
        return None
    buffer, offset, _ = max(accesses, key=lambda access: nest.estimate(access.buffer.span))
    elements = SECTOR_BYTES // buffer.dtype.bytes
    is_plain = sizes.slope(offset, last.name) == 1 and not nest.lookups_in(offset)
    if not is_plain or remainders(nest, offset, last.name, elements) is not None:
        return None
    return Skew(offset - sizes.symbol(last.name), elements // width)
