"""How many instructions a nest takes, to choose between ways of running it.

`benchmarks/cost_model.py` compares this with measured times.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ...dialects import sizes
from ...dialects.machines import Cpu
from ...dialects.machines.cpus import LINE_BYTES, NestCosts
from ..nests import interior
from ..nests.nest import Axis, Nest
from ..schedules import NestSchedule, Tiling
from .accesses import patterns, prefetch, shuffles
from .staging import windows
from .staging.windows import Access, Window


@dataclass(frozen=True, order=True)
class Candidate:
    instructions: float
    build: Callable[[], NestSchedule] = field(compare=False)


def of_memory(nest: Nest, machine: Cpu) -> float:
    """As many as could run while its operands come from memory."""
    return prefetch.touched_bytes(nest) * machine.nest.byte


def of_nest(
    nest: Nest,
    machine: Cpu,
    width: int,
    inner: Sequence[Axis] = (),
    tiles: Sequence[Window] = (),
    tiling: Tiling | None = None,
) -> float:
    """With vectors along the last axis, inside which the loops `inner` run."""
    costs, last = machine.nest, nest.axes[-1]
    loops = _Loops(nest, width, inner, max(width / machine.lanes, 1))
    total = sum(loops.trips) * costs.trip
    for scalar in nest.scalars():
        if scalar.kind not in ("load", "bit"):
            each = costs.vector if last.name in scalar.axes and width > 1 else costs.scalar
            total += loops.runs(scalar.axes) * scalar.cost * each
    staged = {(window.buffer, offset) for window in tiles for offset in window.offsets}
    if tiling:
        staged = {(load.data, load.exprs[0]) for load in tiling.loads}
        sides = nest.estimate(tiling.across.extent), nest.estimate(last.extent)
        filled = math.prod(-(-n // machine.lanes) * machine.lanes / max(n, 1) for n in sides)
        each = (
            shuffles.stages(machine.lanes, machine.lanes) * costs.shuffle + 2 * costs.masked_access
        )
        each += 2 * costs.jump
        total += len(staged) * nest.estimate(nest.volume()) * filled / machine.lanes * each
    large = {buffer for buffer in nest.buffers if prefetch.is_large(nest, buffer, machine)}
    for access in windows.accesses(nest):
        axes = sizes.symbols(access.offset).union(*(x.axes for x in nest.lookups_in(access.offset)))
        is_plain = width == 1 or last.name not in axes or access[:2] in staged
        each = costs.access if is_plain else _of_access(nest, machine, access, width)
        total += loops.runs(axes) * (each + _of_index(access, costs))
        if access[:2] not in staged and access.buffer in large:
            total += loops.jumps(nest, access) * costs.jump
    halvings = (min(width, machine.lanes).bit_length() - 1) * costs.halving
    for reduction in nest.reductions:
        total += loops.runs(frozenset(axis.name for axis in nest.axes)) * costs.vector
        if not reduction.partials and last.role == "row":
            total += nest.estimate(nest.volume() // nest.volume("row")) * halvings
        elif reduction.partials and last.name not in sizes.symbols(reduction.partials[0][1]):
            total += loops.count(sizes.symbols(reduction.partials[0][1])) * halvings
    if last.role == "row":  # each step of a prefix shuffles and adds two registers of f64
        steps = (width.bit_length() + 1) * 2 * (costs.shuffle + 1)
        total += sum(loops.runs(scan.axes) * steps for scan in nest.scans)
    spilled = min(sum(windows.tile_bytes(tiles, width, 0)) / machine.first_level_tile_bytes, 1)
    for window in tiles:
        around = frozenset([last.name, *(axis.name for axis in inner[: window.depth])])
        each = _of_tile(window, machine) + spilled * window.length * costs.spilled_tile
        if window.stride > 2 * window.length:
            each += machine.lanes * costs.jump
        total += loops.runs(around) * each * (window.is_read + window.is_written)
    return total


def with_margins(nest: Nest, machine: Cpu, width: int, margins: Sequence[interior.Margin]) -> float:
    """Its interior in vectors of that width, and the rest in single registers."""
    *outer, (low, high) = margins
    narrow = min(width, machine.lanes)
    inner = interior.of(nest, [*outer, (-(-low // narrow) * narrow, high)])
    if low or high:
        count = max(inner.estimate(inner.axes[-1].extent), 0) // width * width
        inner.axes[-1] = replace(inner.axes[-1], extent=count)
    rest = 1 - nest.estimate(inner.volume()) / nest.estimate(nest.volume())
    return of_nest(inner, machine, width) + rest * of_nest(nest, machine, narrow)


class _Loops:
    """A value is computed in the innermost loop that it varies along."""

    def __init__(self, nest: Nest, width: int, inner: Sequence[Axis], registers: float) -> None:
        last, rows = nest.axes[-1], nest.having("row")
        outer = [axis for axis in nest.axes[:-1] if axis not in (*inner, *rows)]
        order = [*outer, *rows] if last in rows else [*outer, last, *inner, *rows]
        self.names, self.lane, self.registers = [axis.name for axis in order], last.name, registers
        self.width = width
        self.extents = {axis.name: nest.estimate(axis.extent) for axis in order}
        self.trips, count = [], 1
        for axis in order:
            count *= -(-nest.estimate(axis.extent) // (width if axis is last else 1))
            self.trips.append(count)

    def count(self, axes: frozenset[str]) -> int:
        pairs = zip(self.names, self.trips, strict=True)
        return max((trips for name, trips in pairs if name in axes), default=1)

    def jumps(self, nest: Nest, access: Access) -> int:
        """How often it goes on elsewhere in memory, where nothing has been fetched for it."""
        trips = dict(zip(self.names, self.trips, strict=True))
        is_vector = sizes.slope(access.offset, self.lane) == 1 and self.lane != self.names[-1]
        reached = self.width if is_vector else 1
        for name in reversed(self.names):
            step = sizes.slope(access.offset, name)
            if step is not None and abs(nest.estimate(step)) > reached + LINE_BYTES // 4:
                return trips[name]
            if step != 0:
                reached = self.extents[name] * max(abs(nest.estimate(step or 1)), 1)
        return 0

    def runs(self, axes: frozenset[str]) -> float:
        return self.count(axes) * (self.registers if self.lane in axes else 1)


def _of_access(nest: Nest, machine: Cpu, access: Access, width: int) -> float:
    """For each register, where the lanes have elements of their own."""
    costs, lane, offset = machine.nest, nest.axes[-1].name, access.offset
    is_looked_up = nest.is_looked_up_along(offset, lane)
    stride = None if is_looked_up else sizes.slope(offset, lane)
    if stride == 1:
        is_whole = access.guard is None and sizes.exact_div(nest.axes[-1].extent, width)
        return costs.access if is_whole else costs.masked_access
    lanes = min(width, machine.lanes)
    pattern = patterns.lane_pattern(nest, offset, lane, lanes)
    if pattern and (access.mode != "update" and (access.mode != "store" or stride)):
        return costs.shuffled_access + (max(pattern) - min(pattern)) // lanes * costs.shuffle
    may_permute = access.mode == "load" and machine.can_permute(access.buffer.dtype)
    if may_permute and patterns.reach(nest, offset, lane, lanes):
        return costs.permuted_access
    steps = {"load": 1, "bit": 1, "store": 1.5, "update": 2.5}[access.mode]
    return steps * lanes * costs.gathered_lane


def _of_index(access: Access, costs: NestCosts) -> float:
    return costs.index_function * len({atom for atom in sizes.atoms(access.offset) if atom.fn})


def _of_tile(window: Window, machine: Cpu) -> float:
    """To fill it or to empty it, for each register's worth of lanes."""
    costs, lanes = machine.nest, machine.lanes
    vectors = window.length if window.is_dense(lanes) else -(-window.length // lanes) * lanes
    stages = shuffles.stages(vectors, lanes) * max(window.dtype.bytes // 2 - 1, 1)
    total = costs.tile + vectors * (stages * costs.shuffle + 2 * costs.access)
    if window.is_repacked(lanes):
        runs = 1 if window.length == window.stride else lanes
        total += runs * -(-window.length * lanes // runs // lanes) * 2 * costs.masked_access
    return total
