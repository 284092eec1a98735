"""Barriers, shuffles and votes. The machine runs one only when all its threads have arrived."""

from collections.abc import Callable

import numpy as np

from ..errors import forbid
from ..races import WARP
from ..threads import Threads
from .isa import DTYPES, Array, Semantics, Shape, instruction

_EVERY_LANE = 0xFFFFFFFF
_REDUCTIONS = {"add": "add", "min": "minimum", "max": "maximum"}


def _pass_barrier(threads: Threads, number: Array) -> None:
    forbid(number != number[0], "divergent barrier: threads name different barriers")
    if threads.are_all_running:
        threads.races.barrier(slice(None))
    else:
        threads.races.barrier(np.flatnonzero(np.bincount(threads.layout.block[threads.running])))


@instruction("bar(?:.cta)?.sync|barrier(?:.cta)?.sync(?:.aligned)?")
def _barrier(_: Shape) -> Semantics:
    return Semantics(_pass_barrier, [], ["u32"], stateful=True, waits="block")


@instruction("bar(?:rier)?(?:.cta)?.red.(popc)(?:.aligned)?.(u32)")
@instruction("bar(?:rier)?(?:.cta)?.red.(and|or)(?:.aligned)?.(pred)")
def _counting_barrier(_: Shape, name: str, result: str) -> Semantics:
    def fn(threads: Threads, number: Array, flag: Array) -> Array:
        _pass_barrier(threads, number)
        block = threads.layout.block[threads.running]
        counts = np.bincount(block, threads.each(~flag if name == "and" else flag))[block]
        return counts == 0 if name == "and" else counts.astype(DTYPES[result])

    return Semantics(fn, [result], ["u32", "pred"], stateful=True, waits="block")


def _require_membership(lane: Array, members: Array) -> None:
    if members.size > 1 or members[0] != _EVERY_LANE:
        forbid(
            members >> lane & 1 == 0, "divergent warp operation: a thread is not in its own mask"
        )


@instruction("shfl.sync.(up|down|bfly|idx).b32")
def _shuffle(shape: Shape, mode: str) -> Semantics:
    count = 2 if shape[:1] == (2,) else 1

    def sources(lane: Array, b: Array, c: Array) -> tuple[Array, Array]:
        b, segment = b & 31, c >> 8 & 31
        first = lane & segment
        last = first | c & 31 & ~segment
        if mode == "idx":
            source = first | b & ~segment
        elif mode == "bfly":
            source = lane ^ b
        else:
            source = lane - b if mode == "up" else lane + b
        in_range = source >= last if mode == "up" else source <= last
        return np.where(in_range, source, lane), in_range

    def fn(threads: Threads, value: Array, b: Array, c: Array, members: Array) -> object:
        layout, value = threads.layout, threads.each(value)
        lane = layout.lane[threads.running]
        _require_membership(lane, members)
        is_uniform = b.size == c.size == members.size == 1 and members[0] == _EVERY_LANE
        if is_uniform and threads.are_warps_whole:
            source, in_range = sources(lane[:WARP], b, c)
            result = value.reshape(-1, WARP).take(source, axis=1).ravel()
            return (result, np.tile(in_range, lane.size // WARP)) if count == 2 else result
        source, in_range = sources(lane, b, c)
        present = layout.lanes_of(threads.ids)[layout.warp[threads.running]] & members
        forbid(present >> source & 1 == 0, "divergent shuffle: its source lane takes no part")
        result = value.take(threads.ids.searchsorted(threads.ids + (source - lane)))
        return (result, in_range) if count == 2 else result

    return Semantics(fn, ["b32", "pred"][:count], ["b32"] * 4, stateful=True, waits="warp")


# Each takes the lanes that vote yes, and the lanes that vote.
_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "all": lambda yes, voters: yes == voters,
    "any": lambda yes, voters: yes != 0,
    "uni": lambda yes, voters: (yes == voters) | (yes == 0),
    "ballot": lambda yes, voters: yes,
}


@instruction("vote.sync.(all|any|uni).(pred)")
@instruction("vote.sync.(ballot).(b32)")
def _vote(_: Shape, mode: str, result: str) -> Semantics:
    def fn(threads: Threads, flag: Array, members: Array) -> Array:
        layout, ids = threads.layout, threads.ids
        _require_membership(layout.lane[ids], members)
        groups = (ids[threads.each(flag)], ids)
        return _VOTES[mode](*(layout.lanes_of(g)[layout.warp[ids]] & members for g in groups))

    return Semantics(fn, [result], ["pred", "b32"], stateful=True, waits="warp")


@instruction("redux.sync.(add|min|max).([su]32)")
@instruction("redux.sync.(and|or|xor).(b32)")
def _reduce(_: Shape, name: str, type_: str) -> Semantics:
    combine = getattr(np, _REDUCTIONS.get(name, f"bitwise_{name}"))

    def fn(threads: Threads, value: Array, members: Array) -> Array:
        layout, value = threads.layout, threads.each(value)
        _require_membership(layout.lane[threads.running], members)
        keys = layout.warp[threads.running] << 32 | members
        order = keys.argsort(kind="stable")
        groups, starts = np.unique(keys[order], return_index=True)
        totals: Array = combine.reduceat(value[order], starts, dtype=value.dtype)
        return np.asarray(totals[groups.searchsorted(keys)])

    return Semantics(fn, [type_], [type_, "b32"], stateful=True, waits="warp")


@instruction("activemask.b32")
def _active_mask(_: Shape) -> Semantics:
    def fn(threads: Threads) -> Array:
        layout = threads.layout
        lanes: Array = layout.lanes_of(threads.ids)[layout.warp[threads.running]]
        return lanes

    return Semantics(fn, ["b32"], [], stateful=True)


@instruction("bar.warp.sync")
def _warp_barrier(_: Shape) -> Semantics:
    def fn(threads: Threads, members: Array) -> None:
        layout = threads.layout
        _require_membership(layout.lane[threads.running], members)
        threads.races.warp_barrier(layout.block[threads.running], layout.within[threads.running])

    return Semantics(fn, [], ["b32"], stateful=True, waits="warp")
