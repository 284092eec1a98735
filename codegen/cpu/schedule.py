"""The fields of a CPU schedule, and the values that they may have.

An *item* is the least that a thread takes: see `loops`. A *share* is a range of items. A
*streaming* store bypasses the caches, where an ordinary one first reads the line that it replaces.
It must be aligned, so rows of an odd length are *peeled*: a masked vector comes first, and the
whole ones start where the result's do.
"""

from dataclasses import dataclass
from typing import Annotated

from ...dialects import sizes
from ...dialects.schema import Count, integer, one_of
from ...dialects.sizes import Size
from ..nests import interior
from ..nests.nest import ALIGNED_KINDS, Axis, Buffer, Nest, Store, walk
from ..nests.sweeps import Sweep
from ..schedules import NestSchedule, Transposing, fields, verified_sweeps
from ..schedules.fields import inside, require, require_among, require_length
from .accesses import lookups
from .accesses.patterns import LONGEST_STRIDE
from .scratch import Scratch

MOST_LANES = 32  # the bits of a packed mask are read 64 at a time, from anywhere in a byte
_LARGEST_BLOCK = 1 << 16  # elements, which is well within the margin of an index
_MOST_STACK_BYTES = 1 << 18  # any thread has as much
_MOST_SCANNED = 1 << 12  # columns, whose totals are on the stack
_FARTHEST = 1 << 40  # elements ahead, so that the address of a prefetch cannot overflow


@dataclass(frozen=True, kw_only=True)
class Prefetch:
    load: str  # or a store; it must move along the last axis in short steps
    ahead: Size  # elements from the one that it is at now


@dataclass(frozen=True, kw_only=True)
class SweepSchedule:
    unroll: int  # 1, 2, 4 or 8 whole vectors in a trip; with 0, masked vectors do it all
    prefetch: tuple[Prefetch, ...] = ()  # what each trip asks the caches for
    peel: str = ""  # the streaming store to whose addresses the vectors are aligned
    peel_ahead: Annotated[int, integer(0, 64)] = 0  # that store is prefetched so many rows on


@dataclass(frozen=True, kw_only=True)
class Vectorised(NestSchedule):
    """Vectors along the last axis, as `loops.NestLoops` builds them."""

    width: Annotated[int, fields.power_of_two(1, MOST_LANES)]  # the lanes of a vector
    block: Count  # elements in an item (0: the whole last axis), or in one level of a cascaded sum
    outer_blocks: tuple[Count, ...] = ()  # an item's steps of each outer parallel loop (0: all)
    sweeps: tuple[SweepSchedule, ...]  # one for each loop over the row
    keep: tuple[str, ...] = ()  # values that wait in scratch memory for a later sweep
    scratch: Annotated[str, one_of(("stack", "heap"))] = "stack"  # where the kept values wait
    streaming: tuple[str, ...] = ()  # results that bypass the caches, on x86
    prefetch_level: Annotated[int, integer(1, 2)] = 2  # the cache that prefetches fill
    lookups_ahead: Annotated[int, integer(0, 64)] = 0  # steps by which picked rows are prefetched
    scanned_columns: Count = 0  # of an item that runs a scan row by row; 0 takes one vector of them
    margins: tuple[Count, ...] = ()  # points at each loop's two ends; the rest tests fewer bounds

    @property
    def margin_pairs(self) -> list[interior.Margin]:
        return list(zip(self.margins[::2], self.margins[1::2], strict=True))

    def tile_bytes(self, nest: Nest) -> int:
        """Of scratch memory, besides the kept values."""
        return 8 * self.scanned_columns * len(nest.scans) if self.scanned_columns else 0

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        if blocks := self.outer_blocks:
            is_plain = not (nest.factors or isinstance(self, Transposing))
            require(is_plain, "outer_blocks", blocks, "the nest's tiles decide its items")
            require_length("outer_blocks", blocks, len(outer_axes(nest)), "outer parallel loop")
            problem = f"none may exceed {_LARGEST_BLOCK}"
            require(max(blocks) <= _LARGEST_BLOCK, "outer_blocks", blocks, problem)
        if nest.packs_bits:
            require(self.width >= 8, "width", self.width, "a vector must fill a byte of a mask")
        if lanes_may_collide(nest):
            require(self.width == 1, "width", self.width, "two lanes might add to one element")
        if self.lookups_ahead:
            has_rows = type(self) is Vectorised and bool(lookups.picked_rows(nest))
            require(has_rows, "lookups_ahead", self.lookups_ahead, "no index picks a row")
        if count := self.scanned_columns:
            is_possible = type(self) is Vectorised and can_scan_by_rows(nest)
            require(is_possible, "scanned_columns", count, "the nest does not just scan columns")
            trip = self.width * max(1, *(own.unroll for own in self.sweeps))
            valid = fields.power_of_two(trip, _MOST_SCANNED)
            require(valid.admits(count), "scanned_columns", count, f"must be {valid.description}")
        if self.margins:
            self._verify_margins(nest)
        if multiplies_along_lanes(nest):
            require(self.width == 1, "width", self.width, "a product of floats is formed in order")
        sweeps = verified_sweeps(nest, self.keep)
        if self.scratch == "stack":
            scratch = Scratch(nest, sweeps, self.width, self.tile_bytes(nest))
            fits = scratch.is_within(_MOST_STACK_BYTES)
            require(fits, "scratch", "stack", "the kept values may be too large for it")
        stores = [s for sweep in sweeps for s in sweep.stores if can_stream(nest, s)]
        results = dict.fromkeys(store.buffer.name for store in stores if self.width > 1)
        require_among("streaming", self.streaming, results)
        require_length("sweeps", self.sweeps, len(sweeps), "sweep")
        for number, (own, sweep) in enumerate(zip(self.sweeps, sweeps, strict=True)):
            with inside(f"sweeps[{number}]"):
                require_among("unroll", own.unroll, (0, 1, 2, 4, 8))
                self._verify_prefetches(nest, own)
                self._verify_peel(nest, own, sweep)
        if self.block or is_cascaded(nest):
            trip = self.width * max(1, *(own.unroll for own in self.sweeps))
            valid = fields.power_of_two(trip, _LARGEST_BLOCK)
            require(valid.admits(self.block), "block", self.block, f"must be {valid.description}")

    def _verify_margins(self, nest: Nest) -> None:
        def holds(condition: bool, problem: str) -> None:
            require(condition, "margins", self.margins, problem)

        holds(type(self) is Vectorised and interior.has_interior(nest), "the nest is not pointwise")
        require_length("margins", self.margins, 2 * len(nest.axes), "end of a loop")
        holds(max(self.margins) <= _LARGEST_BLOCK, f"none may exceed {_LARGEST_BLOCK}")
        holds(self.width > 1 and self.block == 0, "an item must take whole rows, in vectors")
        holds(not any(own.peel for own in self.sweeps), "the sweep is peeled")

    def _verify_prefetches(self, nest: Nest, own: SweepSchedule) -> None:
        for number, prefetch in enumerate(own.prefetch):
            with inside(f"prefetch[{number}]"):
                require_among("load", prefetch.load, prefetchable(nest) if self.width > 1 else ())
                ahead, known = prefetch.ahead, {*nest.symbols, *(a.name for a in nest.axes)}
                require(sizes.symbols(ahead) <= known, "ahead", ahead, "the nest has no such size")
                require(abs(nest.estimate(ahead)) < _FARTHEST, "ahead", ahead, "that is too far")

    def _verify_peel(self, nest: Nest, own: SweepSchedule, sweep: Sweep) -> None:
        if not own.peel:
            require(own.peel_ahead == 0, "peel_ahead", own.peel_ahead, "the sweep is not peeled")
            return
        is_possible = can_peel(nest, sweep) and not isinstance(self, Transposing)
        require(is_possible, "peel", own.peel, "the vectors of this sweep cannot start anywhere")
        streaming = (s for s in sweep.stores if s.buffer.name in self.streaming)
        require_among("peel", own.peel, (s.name for s in streaming if can_stream(nest, s)))
        require(own.unroll == 1, "unroll", own.unroll, "a peeled sweep must have 1")


@dataclass(frozen=True, kw_only=True)
class Tiled(Vectorised, Transposing):
    """An item is a tile of `rows` by `block` elements, as `tiles.TiledLoops` builds it."""

    rows: Annotated[int, fields.power_of_two(2, _LARGEST_BLOCK)]  # of a tile, along `across`
    square: Annotated[int, fields.power_of_two(2, 16)]  # the side that is transposed in registers
    prefetch_tiles: tuple[str, ...] = ()  # loads whose next tile is prefetched

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        holds = self.square <= min(self.rows, self.block)
        require(holds, "square", self.square, "must not exceed 'rows' or 'block'")
        size = self.rows * self.block * sum(load.dtype.bytes for load in self.tiling(nest).loads)
        problem = f"tiles of {self.block} columns then take {size} bytes of the stack"
        require(size <= _MOST_STACK_BYTES, "rows", self.rows, problem)
        require_among("prefetch_tiles", self.prefetch_tiles, self.tiled)


def outer_axes(nest: Nest) -> list[Axis]:
    return [axis for axis in nest.axes[:-1] if axis.role == "parallel"]


def is_cascaded(nest: Nest) -> bool:
    """Whether `block` cuts up its sweeps, and not its items."""
    return bool(nest.having("row")) or nest.axes[-1].role == "split"


def lanes_may_collide(nest: Nest) -> bool:
    return nest.axes[-1].role == "split" and any(s.is_update for s in nest.stores)


def can_scan_by_rows(nest: Nest) -> bool:
    is_whole = all(r in nest.guests for r in nest.reductions) and not any(
        s.per_row for s in nest.stores
    )
    return bool(nest.scans) and not nest.is_along_rows and is_whole


def multiplies_along_lanes(nest: Nest) -> bool:
    """A partial product in another order might overflow, where eager's is 0 already."""
    return nest.is_along_rows and any(s.data == "prod" and s.dtype.is_float for s in nest.scans)


def prefetchable(nest: Nest) -> dict[str, tuple[Buffer, Size]]:
    """The buffers and offsets of loads and stores, by their names."""
    loads = {s.name: (s.data, s.exprs[0]) for s in nest.named_scalars.values() if s.kind == "load"}
    stores = {s.name: (s.buffer, s.offset) for s in nest.stores if s.combine == "set"}
    last, steps = nest.axes[-1].name, (-1, *range(1, LONGEST_STRIDE + 1))
    return {
        name: (buffer, offset)
        for name, (buffer, offset) in (loads | stores).items()
        if sizes.slope(offset, last) in steps and not nest.lookups_in(offset)
    }


def can_stream(nest: Nest, store: Store) -> bool:
    is_fresh = store.combine == "set" and not store.buffer.is_in_place
    return is_fresh and _is_contiguous(nest, store.offset)


def _is_contiguous(nest: Nest, offset: Size) -> bool:
    return not nest.lookups_in(offset) and sizes.slope(offset, nest.axes[-1].name) == 1


def can_peel(nest: Nest, sweep: Sweep) -> bool:
    """Whether the vectors may start anywhere in a row.

    That would change the bits of a reduction. Kept values, packed masks and some scalars rely on
    vectors that start at multiples of their width.
    """
    last = nest.axes[-1]
    if sweep.keeps or sweep.reductions or nest.packs_bits or nest.scans:
        return False
    if last.role == "split" or (last.role == "parallel" and nest.having("row")):
        return False
    scalars = list(walk(sweep.roots(nest), sweep.reloads))
    offsets = (scalar.exprs[0] for scalar in scalars if scalar.kind == "load")
    if nest.factors and any(sizes.slope(offset, last.name) is None for offset in offsets):
        return False  # an epilogue shuffles such a load, where any other nest gathers it
    return not any(scalar.kind in ALIGNED_KINDS for scalar in scalars)
