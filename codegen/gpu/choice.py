"""Chooses how many threads share a piece of a nest, and how much each one holds at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dialects import sizes
from ...dialects.machines.gpus import MOST_THREADS, WARP, Gpu
from ...dialects.sizes import Size
from ..nests import sweeps
from ..nests.nest import Nest
from ..schedules import Tiling, choose_tiling, common
from . import accesses
from .attention import schedule as attention
from .kernel_schedule import GpuSchedule
from .schedule import Blockwise, Flat, Teams, Tiled, row_vectors, team_count

_QUARTER_WARP = WARP // 4  # as many vectors of 16 bytes fill a cache line


def choose(nests: Sequence[Nest], machine: Gpu) -> GpuSchedule:
    def variant(may_assume: bool) -> tuple[Blockwise, ...]:
        return tuple(_Chooser(n, machine, may_assume, len(nests) == 1).choose() for n in nests)

    usual = variant(may_assume=True)
    assumes = any(own.assuming_field(nest) for own, nest in zip(usual, nests, strict=True))
    general = variant(may_assume=False) if assumes else ()
    return GpuSchedule(nests=usual, general=general)


def _power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@dataclass(frozen=True)
class _Chooser:
    nest: Nest
    machine: Gpu
    may_assume: bool  # it is not for the general variant
    is_alone: bool  # no other nest shares the kernel, so blocks may have any size

    def choose(self) -> Blockwise:
        nest = self.nest
        if nest.attention:
            return attention.choose(nest, self.machine, self.may_assume)
        if nest.is_fixed:
            return self._fixed()
        tiling = choose_tiling(nest, self.machine)
        width = accesses.widest_vectors(nest, tiling) if self.may_assume else 1
        if tiling:
            return self._tiled(tiling, width)
        if not nest.reductions:
            return self._flat(width)
        return self._along_rows(width) if nest.is_along_rows else self._down_columns(width)

    def _common(self, width: int, tiling: Tiling | None = None) -> dict[str, Any]:
        return common(self.nest, tiling) | {"threads": self.machine.block_threads, "width": width}

    def _flat(self, width: int) -> Flat:
        nest, machine = self.nest, self.machine
        *lines, length = accesses.counts(nest, nest.axes, width)
        vectors = nest.estimate(sizes.product(lines) * length)
        unroll = max(machine.pointwise_elements // width // len(nest.stores), 1)
        while unroll > 1 and vectors < 2 * unroll * machine.filling_threads:
            unroll //= 2
        each = machine.block_threads * unroll
        is_even = sizes.exact_div(length, each) is not None
        is_long = nest.estimate(length) * machine.most_idle_threads >= each
        by_lines = bool(lines) and (is_even or is_long)
        skew = by_lines and accesses.skew_of(nest, width) is not None
        return Flat(**self._common(width), unroll=unroll, by_lines=by_lines, skew=skew)

    def _tiled(self, tiling: Tiling, width: int) -> Tiled:
        nest, machine, side = self.nest, self.machine, self.machine.tile_side
        held = sum(load.dtype.computed_in.bytes for load in tiling.loads)
        is_large = all(nest.estimate(a.extent) > side for a in (tiling.across, nest.axes[-1]))
        is_doubled = is_large and width > 1 and held <= machine.large_tile_bytes
        if side * side // width < machine.block_threads:  # some threads would have no vector
            is_doubled = 2 * side * (2 * side + 1) * held <= machine.shared_bytes
            width = width if is_doubled else width // 2
        return Tiled(**self._common(width, tiling), tile=2 * side if is_doubled else side)

    def _fixed(self) -> Teams:
        """Without vectors, since those depend on what is read, and on how that is aligned."""
        nest, machine = self.nest, self.machine
        share, unroll = self._share(row_vectors(nest, 1)), machine.loop_loads
        most = machine.block_threads if nest.is_along_rows else machine.block_threads // WARP
        team = min(_power_above(-(-share // unroll)), most)
        return Teams(**self._common(1), team=team, unroll=min(-(-share // team), unroll))

    def _share(self, length: Size) -> int:
        """How much of `length` one team covers."""
        parts = 1 if self.nest.having("row") else self.nest.parts
        return max(self.nest.estimate(length // parts), 1)

    def _has_several_sweeps(self) -> bool:
        return len(sweeps.plan_sweeps(self.nest)) > 1

    def _holds_all(self, length: Size, capacity: int) -> bool:
        """Whether `capacity` positions cover a row. A dynamic one is taken to stay short enough."""
        if self.nest.estimate(length) > capacity or not self.nest.having("row"):
            return False
        return isinstance(length, int) or (self.may_assume and self._has_several_sweeps())

    def _along_rows(self, width: int) -> Teams:
        nest, machine = self.nest, self.machine
        length, has_columns = row_vectors(nest, width), nest.is_inner_outer
        share = self._share(length)
        if not isinstance(length, int):
            share = _power_above(share + share // 2)  # room to grow
        operands = len(accesses.large_accesses(nest))
        if has_columns:
            operands += sum(len(reduction.partials) for reduction in nest.reductions)
        crowding = 2 if operands > machine.busy_operands else 1
        # Without vectors, each element takes registers for its address too.
        most = max(machine.resident_elements // crowding // max(width, 2), 1)
        most = min(most, self._most_points(width))
        preferred = max(min(machine.preferred_elements // crowding // width, most), 1)
        team = self._row_team(share, width, preferred)
        unroll = -(-share // team)
        threads = max(machine.block_threads, team)
        chosen = Teams(**common(nest), threads=threads, width=width, team=team, unroll=unroll)

        if unroll <= most and self._holds_all(length, team * unroll):
            chosen = replace(chosen, resident=True)
            if has_columns:
                threads = machine.row_threads if self.is_alone else threads
                chosen = replace(chosen, threads=threads, merged_bytes=machine.merged_bytes)
        else:
            chosen = replace(chosen, unroll=min(unroll, self._loop_unroll(width, crowding)))
            if has_columns:  # they accumulate in memory, so a part cannot be shared out
                chosen = replace(chosen, team=threads)
            elif team == threads and self.may_assume:
                chosen = self._keeping(chosen, length)
        return replace(chosen, skew=chosen.may_skew(nest))

    def _row_team(self, share: int, width: int, preferred: int) -> int:
        """It grows while its threads would hold too much, or while the device is not half full."""
        nest, machine = self.nest, self.machine
        rows = nest.estimate(team_count(nest, width))
        if nest.is_inner_outer:
            rows = nest.estimate(nest.volume("parallel") * nest.volume("split"))
        team = min(
            _power_above(share), WARP if share * width > machine.short_row else _QUARTER_WARP
        )
        largest = machine.row_threads if self.is_alone else machine.block_threads
        while team < min(largest, share):
            holds_much = share > team * (preferred + preferred // 2)
            if not holds_much and 2 * rows * team > machine.filling_threads // 2:
                break
            team *= 2
        return team

    def _loop_unroll(self, width: int, crowding: int = 1) -> int:
        usual = min(self.machine.loop_elements // width, self.machine.loop_loads) // crowding
        return max(min(usual, self._most_points(width)), 1)

    def _most_points(self, width: int) -> int:
        """That a thread may have at once, if each takes many loads, be they from a cache."""
        each = max(width, 4)  # a narrow load takes registers for its address and its guard too
        return max(self.machine.most_loaded_elements // (each * max(self._loads(), 1)), 1)

    def _loads(self) -> int:
        reduced = {axis.name for axis in self.nest.reduced_axes}
        return sum(s.kind == "load" and bool(s.axes & reduced) for s in self.nest.scalars())

    def _keeping(self, chosen: Teams, length: Size) -> Teams:
        """Have values wait in shared memory for the later sweeps, as far as it goes."""
        nest, machine = self.nest, self.machine
        if not self._has_several_sweeps():
            return chosen
        # Each warp leaves up to three values of each reduction for the others.
        exchanged = 3 * (MOST_THREADS // WARP) * sum(r.input.dtype.bytes for r in nest.reductions)
        room = machine.shared_bytes - max(machine.exchange_bytes, exchanged)
        held = max(s.dtype.computed_in.bytes for s in nest.scalars() if s.dtype.is_float or s.axes)
        row_bytes = max(nest.estimate(length), 1) * chosen.width * held
        keep = sweeps.choose_kept(nest, 1, min(room // row_bytes, machine.kept_rows))
        if keep and 2 * row_bytes > room and self.is_alone:  # one block must fill its processor
            chosen = replace(chosen, threads=MOST_THREADS, team=MOST_THREADS)
        return replace(chosen, keep=keep)

    def _down_columns(self, width: int) -> Teams:
        nest, machine, threads = self.nest, self.machine, self.machine.block_threads
        length = row_vectors(nest, width)
        share, columns = self._share(length), max(nest.estimate(team_count(nest, width)), 1)
        fewest_teams = min(_power_above(columns), _QUARTER_WARP if width > 1 else WARP)
        most, has_several_sweeps = self._loop_unroll(width), self._has_several_sweeps()
        team = 1
        while 2 * team <= min(threads // fewest_teams, share):
            helps_to_fill = columns * team < machine.filling_threads and 4 * team <= share
            helps_to_hold = has_several_sweeps and share > team * most
            if not (helps_to_fill or helps_to_hold):
                break
            team *= 2
        unroll = -(-share // team)
        is_resident = unroll <= most and self._holds_all(length, team * unroll)
        if not is_resident:
            is_busy = len(accesses.large_accesses(nest)) > machine.busy_operands
            unroll = min(unroll, self._loop_unroll(width, 2 if is_busy else 1))
        return Teams(**self._common(width), team=team, unroll=unroll, resident=is_resident)
