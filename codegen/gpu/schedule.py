"""The fields of a GPU schedule, the values that they may have, and the launch that follows.

A LayerNorm over 4096x768 f32 has rows of 192 vectors of 4. So a *team* of 64 threads takes a row,
each with 3 vectors in its registers, and a block of 256 threads has 4 teams.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ...dialects import sizes
from ...dialects.machines.gpus import MOST_THREADS, WARP
from ...dialects.schema import integer
from ...dialects.sizes import Size
from ..nests.nest import Nest
from ..schedules import INDEX_MARGIN, NestSchedule, Transposing, verified_sweeps
from ..schedules.fields import Flag, power_of_two, require
from . import accesses
from .accesses import Skew

_MOST_UNROLLED = 32  # a thread has no registers for more


class Mapping(NamedTuple):
    """What follows from a schedule. A block is `y` rows of `x` threads along the last axis."""

    blocks: Size
    x: int
    y: int
    width: int
    unroll: int  # vectors that a thread has at once
    is_resident: bool = False
    skew: Skew | None = None

    @property
    def threads(self) -> int:
        return self.x * self.y


@dataclass(frozen=True, kw_only=True)
class Blockwise(NestSchedule):
    """What every nest on a GPU has."""

    threads: Annotated[int, power_of_two(WARP, MOST_THREADS)]  # in a block; alike for all nests
    width: Annotated[int, power_of_two(1, accesses.MOST_LANES)]  # elements in a vector

    def mapping(self, nest: Nest) -> Mapping:
        raise NotImplementedError

    def zeros(self, nest: Nest) -> list[Size]:
        """The sizes that must be 0 for the code to be right."""
        if self.width == 1:
            return []
        return accesses.vector_conditions(nest, self.tiling(nest), self.width) or []

    def assuming_field(self, nest: Nest) -> str | None:
        """A field by which the code would not be right for every launch."""
        return "width" if self.width > 1 else None

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        widest = accesses.widest_vectors(nest, self.tiling(nest))
        require(self.width <= widest, "width", self.width, f"the nest's accesses allow {widest}")


@dataclass(frozen=True, kw_only=True)
class Strided(Blockwise):
    """The threads take vectors in turn."""

    unroll: Annotated[int, integer(1, _MOST_UNROLLED)]  # vectors that a thread has at once
    skew: Flag = False  # threads start a little before their row, at a sector of memory

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        problem = "no plain row of the nest starts within a sector"
        require(not self.skew or self.skew_in(nest) is not None, "skew", True, problem)

    def skew_in(self, nest: Nest) -> Skew | None:
        return accesses.skew_of(nest, self.width) if self.skew else None


@dataclass(frozen=True, kw_only=True)
class Flat(Strided):
    """Each thread takes a few vectors of a nest without reductions: see `pointwise`."""

    by_lines: Flag = False  # a block stays on one line of the last axis, which spares divisions

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        require(not self.by_lines or len(nest.axes) > 1, "by_lines", True, "there is only one line")
        require(not self.skew or self.by_lines, "skew", True, "that needs 'by_lines'")

    def blocks_per_line(self, nest: Nest) -> Size:
        skew = self.skew_in(nest)
        length = nest.axes[-1].extent // self.width + (skew.period - 1 if skew else 0)
        return sizes.ceildiv(length, self.threads * self.unroll)

    def mapping(self, nest: Nest) -> Mapping:
        *lines, length = accesses.counts(nest, nest.axes, self.width)
        if self.by_lines:
            blocks = sizes.product(lines) * self.blocks_per_line(nest)
        else:
            blocks = sizes.ceildiv(sizes.product(lines) * length, self.threads * self.unroll)
        if not lines and self.width > 1:  # there may be nothing but the tail
            blocks = sizes.maximum(blocks, 1)
        return Mapping(blocks, self.threads, 1, self.width, self.unroll, skew=self.skew_in(nest))


@dataclass(frozen=True, kw_only=True)
class Tiled(Blockwise, Transposing):
    """Each block takes a square tile, which it transposes in shared memory: see `pointwise`."""

    tile: Annotated[int, power_of_two(8, 128)]  # elements on a side of the tile

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        vectors = self.tile * self.tile // self.width
        fewest = max(self.tile // self.width, vectors // _MOST_UNROLLED)
        problem = f"a tile of {vectors} vectors takes from {fewest} to {vectors} threads"
        require(fewest <= self.threads <= vectors, "threads", self.threads, problem)

    def tile_counts(self, nest: Nest) -> list[Size]:
        sides = (self.across, nest.axes[-1].name)
        return [sizes.ceildiv(a.extent, self.tile if a.name in sides else 1) for a in nest.axes]

    def mapping(self, nest: Nest) -> Mapping:
        x = self.tile // self.width
        y = self.threads // x
        return Mapping(sizes.product(self.tile_counts(nest)), x, y, self.width, self.tile // y)


@dataclass(frozen=True, kw_only=True)
class Teams(Strided):
    """A team of threads shares each row, or each part of a split one: see `teams`."""

    team: Annotated[int, power_of_two(1, MOST_THREADS)]  # the threads that share a row
    resident: Flag = False  # a team holds its whole row in registers, and needs no loop
    keep: tuple[str, ...] = ()  # values that wait in shared memory for a later sweep
    merged_bytes: Annotated[int, integer(0, 1 << 20)] = 0  # of resident columns, merged at once

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        require(self.team <= self.threads, "team", self.team, f"a block has {self.threads} threads")
        is_alone, length = self.team == self.threads, row_vectors(nest, self.width)
        if nest.packs_bits:
            holds = self.mapping(nest).x * self.width >= 8
            require(holds, "team", self.team, "neighbouring threads must fill a byte of a mask")
        if self.resident:
            require(bool(nest.having("row")), "resident", True, "the nest has no whole rows")
            problem = f"a team holds {self.team * self.unroll} of the row's {length} vectors"
            require(nest.estimate(length) <= self.team * self.unroll, "resident", True, problem)
        elif nest.is_inner_outer:
            require(is_alone, "team", self.team, "columns in memory need one team in a block")
        if not (self.resident and nest.is_inner_outer):
            problem = "the nest has no resident columns"
            require(self.merged_bytes == 0, "merged_bytes", self.merged_bytes, problem)
        if self.keep:
            is_possible = is_alone and nest.is_along_rows and not nest.is_inner_outer
            problem = "that needs one team in a block, which loops along plain rows"
            require(is_possible and not self.resident, "keep", self.keep, problem)
            verified_sweeps(nest, self.keep)
        if self.skew:
            require(self.may_skew(nest), "skew", True, "a team cannot start before its row")

    def may_skew(self, nest: Nest) -> bool:
        skew = accesses.skew_of(nest, self.width)
        if not skew or self.keep or nest.is_inner_outer or nest.reduced_axes != nest.axes[-1:]:
            return False
        spare = self.team * self.unroll - row_vectors(nest, self.width)
        return not self.resident or sizes.is_nonnegative(spare - skew.period + 1)

    def zeros(self, nest: Nest) -> list[Size]:
        found = super().zeros(nest)
        if self.resident:  # a dynamic row is taken to stay short enough
            found.append(row_vectors(nest, self.width) // (self.team * self.unroll + 1))
        return found

    def assuming_field(self, nest: Nest) -> str | None:
        if self.keep:  # the row may outgrow shared memory
            return "keep"
        if self.resident and not isinstance(row_vectors(nest, self.width), int):
            return "resident"
        return super().assuming_field(nest)

    def extremes(self, nest: Nest) -> list[Size]:
        """The parts of a split reduction interleave, so one trip of theirs may be very long."""
        each = self.team * self.unroll
        trip = nest.parts * each * self.width
        is_short = trip <= INDEX_MARGIN if isinstance(trip, int) else each <= MOST_THREADS
        if nest.having("row") or is_short:
            return nest.extremes
        return [*nest.extremes, nest.volume("split") + trip]

    def mapping(self, nest: Nest) -> Mapping:
        teams, items = self.threads // self.team, team_count(nest, self.width)
        x, y = (self.team, teams) if nest.is_along_rows else (teams, self.team)
        blocks = items if nest.is_inner_outer else sizes.ceildiv(items, teams)
        return Mapping(blocks, x, y, self.width, self.unroll, self.resident, self.skew_in(nest))


def row_vectors(nest: Nest, width: int) -> Size:
    """The steps that one thread alone would take to cover the reduced axes."""
    return sizes.product(accesses.counts(nest, nest.reduced_axes, width))


def team_count(nest: Nest, width: int) -> Size:
    return nest.parts * sizes.product(accesses.counts(nest, nest.having("parallel"), width))
