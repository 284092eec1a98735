"""Loops that cover axes with vectors."""

from collections.abc import Callable, Sequence

from ...dialects import sizes
from ...dialects.dtypes import I32, I64
from ...dialects.machines import Cpu
from ...dialects.sizes import Size
from ..emitter import casts, control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Prefix
from ..emitter.scope import Scope, exact
from ..nests.nest import Axis

Step = Callable[[list[Scope], list[Lanes]], Sequence[Lanes] | None]
Span = tuple[Lanes, Lanes]
Spans = dict[Axis, Span]


def block_of(scope: Scope, axis: Axis, number: Lanes, size: int) -> Span:
    """The indices in one block of an axis. With `size` 0, the whole axis is one block."""
    extent = scope.first(axis.extent)
    if size == 0:
        return scope.emit.constant(0, extent.dtype), extent
    start = exact("mul", number, size)
    stop = exact("add", start, size)
    return start, stop if sizes.exact_div(axis.extent, size) else scope.emit.imin(stop, extent)


def share_of(scope: Scope, total: Size, number: Lanes, count: Lanes) -> Span:
    """One of `count` nearly equal ranges that cover `total`."""
    emit, index, whole = scope.emit, scope.nest.index, scope.first(total, I64)
    if count.known == 1:
        return emit.constant(0, index), casts.cast(whole, index)
    number, count = casts.cast(number, I64), casts.cast(count, I64)
    start, stop = (casts.cast(emit.udiv(whole * n, count), index) for n in (number, number + 1))
    return start, stop


def tail_mask(first: Lanes, stop: Lanes, width: int) -> Lanes:
    left = exact("sub", stop, first)
    if left.dtype is I64:
        left = casts.cast(left.emit.imin(left, width), I32)
    return left.emit.iota(I32, width) < left


def axis_mask(scope: Scope, axis: Axis, first: Lanes, stop: Lanes, width: int) -> Lanes | None:
    """For a vector at a multiple of `width`, in a span that ends at one or at the axis's end."""
    if sizes.exact_div(axis.extent, width) is not None:
        return None
    mask, machine = tail_mask(first, stop, width), scope.emit.target.machine
    if isinstance(machine, Cpu) and machine.has_free_masks:
        return mask
    rest = axis.extent % width if isinstance(axis.extent, int) else None
    return Prefix(mask, exact("sub", stop, first), rest)


def cover(
    scope: Scope,
    axis: Axis,
    span: Span,
    width: int,
    unroll: int,
    step: Step,
    carried: Sequence[Lanes] = (),
    narrow: int | None = None,
) -> list[Lanes]:
    """Run `step` over `span`: on `unroll` whole vectors at a time, then on single masked ones.

    Those have `narrow` lanes, if that is given.

    The span starts at a multiple of `unroll * width` and ends at one, or at the axis's end. With
    `unroll` 0 there is only the second loop, which halves the code where masks are free.
    """
    emit, index = scope.emit, scope.nest.index
    start, stop = span
    stride, tail = unroll * width, narrow if narrow and unroll else width

    def at(first: Lanes, lanes: int, mask: Lanes | None = None) -> Scope:
        if width == 1:
            return scope.at(**{axis.name: first})
        return scope.lanes(axis.name, first, lanes, mask)

    def whole(first: Lanes, state: list[Lanes]) -> Sequence[Lanes] | None:
        return step([at(exact("add", first, k * width), width) for k in range(unroll)], state)

    def single(first: Lanes, state: list[Lanes]) -> Sequence[Lanes] | None:
        return step([at(first, tail, axis_mask(scope, axis, first, stop, tail))], state)

    if unroll and sizes.exact_div(axis.extent, stride) is not None:
        return control.loop(emit, index, (start, stop, stride), whole, carried)
    if unroll and not (isinstance(axis.extent, int) and axis.extent < stride):
        known = stop.known
        middle = stop & -stride if known is None else emit.constant(int(known) & -stride, index)
        carried = control.loop(emit, index, (start, middle, stride), whole, carried)
        start = middle
    return control.loop(emit, index, (start, stop, tail), single, carried)


def cover_peeled(
    scope: Scope, axis: Axis, span: Span, width: int, head: Lanes, step: Step, narrow: int
) -> None:
    """Run `step` on `head` points, then on whole vectors, then on the rest.

    Both ends take masked vectors of `narrow` lanes. One of those holds the whole head.
    """
    emit, index = scope.emit, scope.nest.index
    start, stop = span
    middle = emit.imin(exact("add", start, head), stop)
    end = exact("add", middle, exact("sub", stop, middle) & -width)

    def masked(first: Lanes, last: Lanes) -> None:
        step([scope.lanes(axis.name, first, narrow, tail_mask(first, last, narrow))], [])

    def whole(first: Lanes, _: list[Lanes]) -> None:
        step([scope.lanes(axis.name, first, width)], [])

    with control.when(start < middle):
        masked(start, middle)
    control.loop(emit, index, (middle, end, width), whole)
    control.loop(emit, index, (end, stop, narrow), lambda first, _: masked(first, stop))
