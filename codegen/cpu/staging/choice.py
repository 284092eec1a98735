"""The ways to stage a nest: an axis for the lanes, the loops inside it, and a width."""

from collections.abc import Iterator
from functools import partial

from ....dialects import sizes
from ....dialects.machines import Cpu
from ...nests import sweeps
from ...nests.nest import Axis, Nest
from ...schedules import common
from .. import estimates
from ..accesses import prefetch
from ..estimates import Candidate
from ..schedule import MOST_LANES, SweepSchedule
from ..scratch import Scratch
from . import schedule, windows
from .schedule import Staged


def candidates(nest: Nest, machine: Cpu) -> Iterator[Candidate]:
    if not schedule.can_stage(nest):
        return
    is_large = nest.estimate(nest.volume()) >= machine.parallel_work
    for lane in schedule.lane_axes(nest):
        moved = schedule.across(nest, lane.name)
        tasks = min(map(nest.estimate, moved.guests.values()), default=machine.enough_items)
        for inner in _inner_loops(nest, moved):
            tiles = windows.find(moved, inner)
            if lane is nest.axes[-1] and not tiles:  # that is the usual schedule
                continue
            whole = nest.estimate(sizes.product(a.extent for a in (*inner, *nest.having("row"))))
            for width in dict.fromkeys([machine.lanes, min(2 * machine.lanes, MOST_LANES)]):
                items = min(nest.estimate(nest.volume()) // max(whole * width, 1), tasks)
                # Wider vectors hide latency, but a large tile is filled in one long burst.
                room = machine.kept_bytes if width == machine.lanes else machine.wide_tile_bytes
                fits = sum(windows.tile_bytes(tiles, width, width)) <= room
                if fits and (items >= machine.few_rows or not is_large):
                    instructions = estimates.of_nest(moved, machine, width, inner, tiles)
                    build = partial(_schedule, nest, moved, inner, width, machine)
                    yield Candidate(instructions, build)


def _inner_loops(nest: Nest, moved: Nest) -> list[tuple[Axis, ...]]:
    """The axes that some access steps along faster than along the lanes' belong together."""
    *others, lane = (axis for axis in moved.axes if axis.role != "row")
    colliding = {axis.name for axis in nest.having("split") if nest.kind == "scatter"}
    position = {axis.name: number for number, axis in enumerate(nest.axes)}
    later = {axis.name for axis in others if position[axis.name] > position[lane.name]}
    faster = set()
    for access in windows.accesses(moved):
        steps = {a.name: sizes.slope(access.offset, a.name) for a in (*others, lane)}
        known = {name: abs(nest.estimate(step)) for name, step in steps.items() if step}
        faster |= {name for name, step in known.items() if step < known.get(lane.name, 0)}
    found = (colliding | later, colliding | later | faster)
    return list(dict.fromkeys(tuple(a for a in others if a.name in names) for names in found))


def _schedule(nest: Nest, moved: Nest, inner: tuple[Axis, ...], width: int, machine: Cpu) -> Staged:
    tiles = windows.find(moved, inner)
    row = max(nest.estimate(nest.volume("row")), 1)
    keep = sweeps.choose_kept(moved, machine.worth_keeping, machine.kept_bytes // (4 * row * width))
    plan = sweeps.plan_sweeps(moved, keep)
    scratch = Scratch(moved, plan, width, sum(windows.tile_bytes(tiles, width, width)))
    each = row * nest.estimate(sizes.product(axis.extent for axis in inner))
    sparse = {w.buffer for w in tiles if w.mode == "bit" or w.stride > 2 * w.length}
    sparse |= {buffer for r in nest.reductions for buffer, _ in r.partials}
    large = (b for b in nest.buffers if prefetch.is_large(nest, b, machine) and b not in sparse)
    fields = common(nest)
    fields["kind"] = "staged"
    return Staged(
        **fields,
        width=width,
        block=max(1 << (machine.block_elements // max(each, 1)).bit_length() >> 1, width),
        sweeps=tuple(SweepSchedule(unroll=0) for _ in plan),
        keep=keep,
        scratch="stack" if scratch.is_within(machine.stack_bytes) else "heap",
        prefetch_level=machine.prefetch_level,
        lanes=moved.axes[-1].name,
        inner=tuple(axis.name for axis in inner),
        prefetch_buffers=tuple(buffer.name for buffer in large),
    )
