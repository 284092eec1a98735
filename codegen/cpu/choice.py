"""Chooses a kernel's schedule on a CPU, from the machine model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...dialects import sizes
from ...dialects.dtypes import F64
from ...dialects.machines import Cpu
from ..nests import interior, sweeps
from ..nests.nest import Nest, walk
from ..nests.sweeps import Sweep
from ..schedules import NestSchedule, Tiling, choose_tiling, common
from . import estimates, schedule
from .accesses import lookups, prefetch
from .attention import schedule as attention_schedule
from .convolutions import choice as convolution_choice
from .estimates import Candidate
from .kernel_schedule import CpuSchedule
from .products import choice as product_choice
from .schedule import MOST_LANES, SweepSchedule, Tiled, Vectorised
from .scratch import Scratch
from .staging import choice as staging
from .staging import windows

_LONGEST_SUM = 4096  # elements in one level of a cascade; more would lose accuracy


def choose(nests: Sequence[Nest], machine: Cpu) -> CpuSchedule:
    touched = sum(map(prefetch.touched_bytes, nests))
    shares = min(max(touched // machine.share_bytes, 1), machine.most_shares)
    chosen = tuple(_choose_nest(nest, machine) for nest in nests)
    if any(nest.factors for nest in nests):  # whose threads steal items instead
        shares = 1
    return CpuSchedule(nests=chosen, shares=shares, parallel_work=machine.parallel_work)


def _choose_nest(nest: Nest, machine: Cpu) -> NestSchedule:
    if nest.attention:
        return attention_schedule.choose(nest, machine)
    if nest.factors or nest.estimate(nest.volume()) < machine.small_nest:
        tiling = None if nest.factors else choose_tiling(nest, machine)
        return _along_last(nest, machine, _width(nest, machine), tiling)
    best = min(usual_candidates(nest, machine))
    if best.instructions > machine.nest.hidden_share * estimates.of_memory(nest, machine):
        staged = min(staging.candidates(nest, machine), default=best)
        if staged.instructions < machine.nest.worth_staging * best.instructions:
            best = staged
    return best.build()


def usual_candidates(nest: Nest, machine: Cpu) -> Iterator[Candidate]:
    """With vectors along the last axis. A short one may take narrow vectors, or none."""
    extent, widths = nest.axes[-1].extent, [_width(nest, machine)]
    is_free = not (nest.is_fixed or nest.packs_bits or _is_serial(nest))
    if is_free and isinstance(extent, int) and 1 < extent <= machine.lanes // 2:
        widths = [1 << (extent - 1).bit_length(), 1]
    tiling = choose_tiling(nest, machine)
    for width in widths:
        instructions = estimates.of_nest(nest, machine, width, tiling=tiling)
        yield Candidate(instructions, partial(_along_last, nest, machine, width, tiling))
    if tiling is None and widths[0] > 1:
        yield from _with_interior(nest, machine, widths[0])


def _with_interior(nest: Nest, machine: Cpu, widest: int) -> Iterator[Candidate]:
    if not interior.has_interior(nest) or _block(nest, machine):
        return
    margins = interior.margins(nest)
    if not any(map(any, margins)):
        return

    def build(width: int) -> NestSchedule:
        chosen = _along_last(nest, machine, width, None, may_peel=False)
        assert isinstance(chosen, Vectorised)
        own = tuple(replace(sweep, unroll=1) for sweep in chosen.sweeps)
        streaming = () if any(margins[-1]) else chosen.streaming  # or the ends would share lines
        flat = tuple(n for pair in margins for n in pair)
        return replace(chosen, sweeps=own, streaming=streaming, margins=flat)

    for width in dict.fromkeys([widest, max(widest // 2, min(widest, machine.lanes))]):
        cost = estimates.with_margins(nest, machine, width, margins)
        yield Candidate(cost, partial(build, width))


def _along_last(
    nest: Nest, machine: Cpu, width: int, tiling: Tiling | None, may_peel: bool = True
) -> NestSchedule:
    rows_at_once = 1 if nest.axes[-1].role == "row" else width
    row_bytes = 4 * nest.estimate(nest.volume("row")) * rows_at_once
    keep = sweeps.choose_kept(nest, machine.worth_keeping, machine.kept_bytes // max(row_bytes, 1))
    plan = sweeps.plan_sweeps(nest, keep)
    is_alone = not nest.factors  # or else it is an epilogue, which its product prefetches for
    is_brief = nest.products and nest.estimate(nest.products.inner) < machine.shortest_unstreamed
    may_stream = width > 1 and (is_alone or is_brief)
    scanned = _scanned_columns(nest, machine, width)
    may_peel &= tiling is None
    streaming = prefetch.streaming(nest, plan, machine, width, may_peel) if may_stream else {}
    streamed = {store.buffer for store in streaming}
    prefetches = {}
    if width > 1 and is_alone:
        prefetches = prefetch.prefetches(nest, plan, machine, width, streamed, bool(scanned))

    def of_sweep(sweep: Sweep) -> SweepSchedule:
        unroll = 1 if scanned else _unroll(nest, machine, sweep, width, bool(streaming))
        own = SweepSchedule(unroll=unroll, prefetch=tuple(prefetches.get(sweep, ())))
        if peeled := [store.name for store in sweep.stores if streaming.get(store)]:
            is_short = nest.estimate(nest.axes[-1].extent) <= machine.block_elements
            return replace(own, peel=peeled[0], peel_ahead=machine.rows_ahead if is_short else 0)
        return own

    chosen = Vectorised(
        **common(nest),
        width=width,
        block=_block(nest, machine),
        sweeps=tuple(map(of_sweep, plan)),
        keep=keep,
        scratch="stack" if Scratch(nest, plan, width).is_within(machine.stack_bytes) else "heap",
        streaming=tuple(buffer.name for buffer in nest.buffers if buffer in streamed),
        prefetch_level=machine.prefetch_level,
        scanned_columns=scanned,
    )
    if nest.products:
        return product_choice.choose(nest, machine, chosen)
    if nest.convolution:
        return convolution_choice.choose(nest, machine, chosen)
    if tiling is None:
        chosen = replace(chosen, lookups_ahead=_lookups_ahead(nest, machine))
        return replace(chosen, outer_blocks=_outer_blocks(nest, machine, chosen.block))
    side = machine.tile_side
    large = tuple(s.name for s in tiling.loads if prefetch.is_large(nest, s.data, machine))
    fields = vars(replace(chosen, block=side)) | common(nest, tiling)
    return Tiled(**fields, rows=side, square=machine.lanes, prefetch_tiles=large)


def _scanned_columns(nest: Nest, machine: Cpu, width: int) -> int:
    """As many as leave enough items. Their totals take a quarter of the first cache."""
    extent = nest.estimate(nest.axes[-1].extent)
    if not schedule.can_scan_by_rows(nest) or extent <= width:
        return 0
    others = nest.estimate(nest.volume("parallel")) // extent
    count = min(machine.block_elements // 4, 1 << (extent - 1).bit_length())
    while count > width and others * -(-extent // count) < 2 * machine.few_rows:
        count //= 2
    return count if count > width else 0


def _lookups_ahead(nest: Nest, machine: Cpu) -> int:
    """Where an index tensor picks rows of a table that does not stay in the second cache."""
    tables = (nest.estimate(x.span) * x.dtype.bytes for x, _ in lookups.picked_rows(nest))
    if max(tables, default=0) < machine.kept_bytes:
        return 0
    steps = machine.prefetch_distance // max(4 * nest.estimate(nest.axes[-1].extent), 1)
    return min(max(steps, 2), machine.most_lookups_ahead)


def _outer_blocks(nest: Nest, machine: Cpu, block: int) -> tuple[int, ...]:
    """So that an item takes a long run of each large operand, while there are enough items."""
    outer = schedule.outer_axes(nest)
    extents = {axis: max(nest.estimate(axis.extent), 1) for axis in nest.axes}
    blocks, numel = dict.fromkeys(outer, 1), math.prod(extents.values())
    wanted = machine.block_elements if nest.having("split") else machine.shortest_item_run
    for buffer, offset, *_ in windows.accesses(nest):
        if 4 * nest.estimate(buffer.span) < numel:
            continue
        steps = {axis: sizes.slope(offset, axis.name) for axis in nest.axes}
        moving = {a: 1 if n is None else abs(nest.estimate(n)) for a, n in steps.items() if n != 0}
        for axis in sorted(moving, key=moving.__getitem__):
            if moving[axis] >= wanted or axis.role == "split":
                break
            if axis in blocks:
                count = -(-wanted // max(moving[axis], 1))
                blocks[axis] = max(blocks[axis], min(count, extents[axis]))
    last = nest.axes[-1]
    along = -(-extents[last] // block) if block and last.role == "parallel" else 1
    enough = min(machine.enough_items, numel // machine.block_elements) / nest.estimate(nest.parts)
    for axis in outer:
        while (
            blocks[axis] > 1 and along * math.prod(extents[a] // blocks[a] for a in outer) < enough
        ):
            blocks[axis] //= 2
    if all(count == 1 for count in blocks.values()):
        return ()
    return tuple(0 if blocks[axis] == axis.extent != 1 else blocks[axis] for axis in outer)


def _is_serial(nest: Nest) -> bool:
    return schedule.lanes_may_collide(nest) or schedule.multiplies_along_lanes(nest)


def _width(nest: Nest, machine: Cpu) -> int:
    """Lanes for several registers at once, whose chains of instructions then overlap."""
    last, native = nest.axes[-1], machine.lanes
    if (_is_serial(nest) or last.extent == 1) and not nest.packs_bits:
        return 1
    if nest.factors:  # wider ones would not divide its tiles
        is_double = nest.factors[0].stores[0].value.dtype is F64
        return max(native // 2 if is_double else native, 8 if nest.packs_bits else 1)
    if nest.is_fixed:
        is_long = nest.estimate(last.extent) >= native / machine.most_idle_lanes
        return min(native * machine.light_registers, MOST_LANES) if is_long else native
    scalars = [scalar for scalar in nest.scalars() if last.name in scalar.axes]
    cost = sum(scalar.cost for scalar in scalars)
    if any(reduction.kind == "softmax" for reduction in nest.reductions):
        cost += machine.softmax_instructions
    extent = nest.estimate(last.extent)
    is_short = isinstance(last.extent, int) and 2 * extent < native
    if is_short and cost * extent < machine.heavy_instructions and not nest.packs_bits:
        return 1  # masks and gathers would cost more than the few lanes save
    is_heavy = cost >= machine.heavy_instructions
    registers = machine.heavy_registers if is_heavy else machine.light_registers
    width = min(native * registers, MOST_LANES)
    if any(scalar.dtype is F64 for scalar in scalars) and not nest.scans:
        width //= 2
    is_small = nest.estimate(nest.volume()) < machine.small_nest
    if is_small or cost > machine.heaviest_instructions:
        width = native
    if nest.scans and native < extent <= 2 * native:  # each row then takes one step, not two
        return min(width, 2 * native)
    if _has_narrow_tail(nest, machine):
        width = min(width, 1 << max(extent, 1).bit_length() - 1)
    else:
        while width > native and -extent % width > extent * machine.most_idle_lanes:
            width //= 2
    return max(width, native, 8 if nest.packs_bits else 1)


def _has_narrow_tail(nest: Nest, machine: Cpu) -> bool:
    """Whether an axis ends in vectors of one register, as it does if nothing is carried."""
    is_summed = any(not r.partials or r in nest.guests for r in nest.reductions)
    is_scanned = bool(nest.scans) and not schedule.can_scan_by_rows(nest)
    return not (is_summed or is_scanned or nest.is_along_rows or machine.has_free_masks)


def _block(nest: Nest, machine: Cpu) -> int:
    longest = machine.block_elements
    if schedule.is_cascaded(nest):
        return min(longest, _LONGEST_SUM)
    if nest.factors:
        return 0
    extent = max(nest.estimate(nest.axes[-1].extent), 1)
    others = nest.estimate(nest.volume("parallel") * nest.parts) // extent
    if others >= machine.enough_items and extent <= machine.longest_item:
        return 0
    if not nest.having("split"):
        return longest
    wanted = extent * max(others, 1) // machine.enough_items
    return min(max(1 << wanted.bit_length(), machine.shortest_block), longest)


def _unroll(nest: Nest, machine: Cpu, sweep: Sweep, width: int, is_streaming: bool) -> int:
    """Enough vectors at once to hide the latency of a reduction, and no more code than that."""
    last = nest.axes[-1]
    if schedule.is_cascaded(nest) and (width == 1 or last.role == "parallel"):
        return 0  # the sweep takes one element at a time
    own = [r for r in sweep.reductions if r not in nest.guests]
    carried = [r for r in own if last.role == "split" or not r.partials]
    if nest.is_fixed and carried:
        return 1
    cost = sum(scalar.cost for scalar in walk(sweep.roots(nest), sweep.reloads))
    if carried and cost <= machine.light_reduction and not nest.factors:
        return max(machine.reduction_registers * machine.lanes // max(width, machine.lanes), 1)
    has_softmax = any(reduction.kind == "softmax" for reduction in carried)
    return 0 if machine.has_free_masks and not is_streaming and not has_softmax else 1
