"""Cuts the result of a product into a grid of items, which threads can share evenly.

A thin item spends more of its time on packing: each packs its columns of the right operand and
reads its rows of the left. So this tries the grids that fill all the threads, and takes the best.

Each thread has a run of the items, whose neighbours share packed blocks. One that has finished
*steals* from the others, so that a core which wakes late or is slowed down holds up nobody.
"""

from collections.abc import Callable
from typing import NamedTuple

from ....dialects.dtypes import I64
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, on_stack
from ..functions import Functions
from ..vector_loops import Span

_TURNS = 64  # in which a thread takes its items, if they are many


class Side(NamedTuple):
    """One axis of the result, counted in units that an item cannot divide."""

    units: Lanes
    unit: Lanes  # elements
    overhead: Lanes  # what the other side's operand costs an item, as so many more elements


def grid(
    functions: Functions, threads: Lanes, batch: Lanes, rows: Side, columns: Side, least: Lanes
) -> tuple[Lanes, Lanes]:
    """How many items there are down and across each matrix; across, no fewer than `least`."""
    found = on_stack(threads.emit, I64, 2)
    integers = [threads, batch, least, *rows, *columns]
    functions.call_routine("grid", (), _search, [found], integers)
    return found.read(), found.at(1).read()


def _search(pointers: list[Pointer], integers: list[Lanes]) -> None:
    (found,), (threads, batch, least, *sides) = pointers, integers
    emit, rows, columns = found.emit, Side(*sides[:3]), Side(*sides[3:])
    batch, ceildiv = emit.imax(batch, 1), emit.ceildiv

    def extent(side: Side, count: Lanes) -> Lanes:
        return ceildiv(side.units, count) * side.unit + side.overhead

    def consider(down: Lanes, best: list[Lanes]) -> list[Lanes]:
        rounds = ceildiv(batch * down * least, threads)
        across = emit.imin(emit.udiv(rounds * threads, batch * down), columns.units)
        time = (
            ceildiv(batch * down * across, threads) * extent(rows, down) * extent(columns, across)
        )
        pairs = zip((time, down, across), best, strict=True)
        return [emit.select(time < best[0], new, old) for new, old in pairs]

    start = [emit.constant(I64.highest, I64), emit.constant(1, I64), least]
    most = emit.imin(threads, rows.units)
    _, down, across = control.loop(emit, I64, (1, most + 1, 1), consider, start)
    found.view(I64).write(down)
    found.view(I64).at(1).write(across)


def clear_counts(workspaces: Pointer, size: Lanes, threads: Lanes) -> None:
    """Each thread's workspace starts with the count of its items that have been taken."""

    def clear(thread: Lanes, _: list[Lanes]) -> None:
        workspaces.at(thread * size).view(I64).write(threads.emit.constant(0, I64))

    control.loop(threads.emit, I64, (0, threads, 1), clear)


def share_out(
    functions: Functions,
    workspaces: Pointer,
    size: int,
    team: Span,
    total: Lanes,
    run: Callable[[Lanes], None],
) -> None:
    """Run those of `total` items that this thread gets. `team` is its number and their count."""
    emit = total.emit
    state = on_stack(emit, I64, 4)
    state.write(emit.constant(0, I64, 4))

    def take() -> list[Lanes]:
        integers = [emit.constant(size, I64), *team, total]
        functions.call_routine("next_item", (), _next_item, [workspaces, state], integers)
        return [state.read()]

    def turn(number: Lanes) -> list[Lanes]:
        run(number)
        return take()

    control.repeat(take(), lambda number: number >= 0, turn)


def _next_item(pointers: list[Pointer], integers: list[Lanes]) -> None:
    """The state has the item or -1, the end of those taken with it, and whose these are."""
    (workspaces, state), (size, thread, threads, total) = pointers, integers
    emit, cells = total.emit, [state.view(I64).at(i) for i in range(3)]
    several = emit.udiv(total, threads * _TURNS) + 1

    def take(item: Lanes, end: Lanes, distance: Lanes) -> list[Lanes]:
        owner = emit.urem(thread + distance, threads)
        start, stop = (emit.udiv(total * n, threads) for n in (owner, owner + 1))
        item = start + emit.wrap(workspaces.at(owner * size).view(I64).add_atomically(several), I64)
        return [
            item,
            emit.imin(item + several, stop),
            emit.select(item < stop, distance, distance + 1),
        ]

    def is_wanting(item: Lanes, end: Lanes, distance: Lanes) -> Lanes:
        return (item >= end) & (distance < threads)

    item, end, distance = (cell.read() for cell in cells)
    item, end, distance = control.repeat([item + 1, end, distance], is_wanting, take)
    for cell, number in zip(cells, (emit.select(item < end, item, -1), end, distance), strict=True):
        cell.write(number)
