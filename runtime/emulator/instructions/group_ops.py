"""Barriers, shuffles and votes. The machine runs one only when all its threads have arrived."""

from typing import Any

import numpy as np

from ..errors import forbid
from ..races import WARP
from ..threads import Threads
from .integer_ops import BINARY
from .isa import Array, Function, Semantics, Shape, family, instruction

_EVERY_LANE = 0xFFFFFFFF
_FOR_BLOCK: dict[str, Any] = {"stateful": True, "waits": "block"}
_FOR_WARP: dict[str, Any] = {"stateful": True, "waits": "warp"}
_BARRIER = "bar(?:rier)?(?:.cta)?"


@instruction(f"{_BARRIER}.sync(?:.aligned)?", "= u32", **_FOR_BLOCK)
def _barrier(threads: Threads, number: Array) -> None:
    forbid(number != number[0], "divergent barrier: threads name different barriers")
    if isinstance(threads.running, slice):
        threads.races.barrier(slice(None))
    else:
        threads.races.barrier(np.flatnonzero(np.bincount(threads.block)))


@instruction(f"{_BARRIER}.red.(popc)(?:.aligned)?.u32", "T = u32 pred", **_FOR_BLOCK)
@instruction(f"{_BARRIER}.red.(and|or)(?:.aligned)?.pred", "T = u32 pred", **_FOR_BLOCK)
def _counting_barrier(name: str, threads: Threads, number: Array, flag: Array) -> Array:
    _barrier(threads, number)
    votes = threads.each(~flag if name == "and" else flag)
    counts = np.bincount(threads.block, votes)[threads.block].astype("u4")
    return np.asarray({"popc": counts, "and": counts == 0, "or": counts != 0}[name])


def _require_membership(threads: Threads, members: Array) -> None:
    if members.size > 1 or members[0] != _EVERY_LANE:
        is_left_out = members >> threads.lane & 1 == 0
        forbid(is_left_out, "divergent warp operation: a thread is not in its own mask")


@family("shfl.sync.(up|down|bfly|idx).b32")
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
        _require_membership(threads, members)
        lane, value = threads.lane, threads.each(value)
        is_uniform = b.size == c.size == members.size == 1 and members[0] == _EVERY_LANE
        if is_uniform and threads.are_warps_whole:
            source, in_range = sources(lane[:WARP], b, c)
            result = value.reshape(-1, WARP).take(source, axis=1).ravel()
            return (result, np.tile(in_range, lane.size // WARP)) if count == 2 else result
        source, in_range = sources(lane, b, c)
        present = threads.lanes_among(threads.ids) & members
        forbid(present >> source & 1 == 0, "divergent shuffle: its source lane takes no part")
        result = value.take(threads.ids.searchsorted(threads.ids + (source - lane)))
        return (result, in_range) if count == 2 else result

    return Semantics(fn, ["b32", "pred"][:count], ["b32"] * 4, **_FOR_WARP)


# Each takes the lanes that vote yes, and the lanes that vote.
_VOTES: dict[str, Function] = {
    "all": lambda yes, voters: yes == voters,
    "any": lambda yes, voters: yes != 0,
    "uni": lambda yes, voters: (yes == voters) | (yes == 0),
    "ballot": lambda yes, voters: yes,
}


@instruction("vote.sync.(all|any|uni).pred", "T = pred b32", **_FOR_WARP)
@instruction("vote.sync.(ballot).b32", "T = pred b32", **_FOR_WARP)
def _vote(mode: str, threads: Threads, flag: Array, members: Array) -> Array:
    _require_membership(threads, members)
    groups = (threads.ids[threads.each(flag)], threads.ids)
    return _VOTES[mode](*(threads.lanes_among(group) & members for group in groups))


@instruction("redux.sync.(add|min|max).[su]32", "T = T b32", **_FOR_WARP)
@instruction("redux.sync.(and|or|xor).b32", "T = T b32", **_FOR_WARP)
def _reduce(name: str, threads: Threads, value: Array, members: Array) -> Array:
    _require_membership(threads, members)
    keys = threads.warp << 32 | members
    order = keys.argsort(kind="stable")
    groups, starts = np.unique(keys[order], return_index=True)
    combine: Any = BINARY[name]
    totals = combine.reduceat(threads.each(value)[order], starts, dtype=value.dtype)
    return np.asarray(totals[groups.searchsorted(keys)])


@instruction("activemask.b32", "T =", stateful=True)
def _active_mask(threads: Threads) -> Array:
    return threads.lanes_among(threads.ids)


@instruction("bar.warp.sync", "= b32", **_FOR_WARP)
def _warp_barrier(threads: Threads, members: Array) -> None:
    _require_membership(threads, members)
    threads.races.warp_barrier(threads.block, threads.within)
