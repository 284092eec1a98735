"""Finds the *windows* of a nest: for each lane, a run of memory that its inner loops stay within.

With lanes along v0, the loads `x[12*v0 + v1]` and `x[12*v0 + 11 - v1]` share a window of 12
elements, which starts at `12*v0`. In its tile they are the rows `v1` and `11 - v1`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ....dialects import dtypes, sizes
from ....dialects.sizes import Size
from ...nests.nest import Axis, Buffer, Nest, Scalar

Mode = Literal["load", "bit", "store", "update"]  # an update keeps what it does not write

LONGEST_DENSE = 32  # elements of a window whose tile is transposed whole, in registers
_LEAST_USE = 1 / 4  # of a window's elements, by one access
_WIDEST_GAP = 16  # elements between loads, which cost less to copy along than a second tile


class Access(NamedTuple):
    buffer: Buffer
    offset: Size
    mode: Mode
    guard: Scalar | None = None


@dataclass(eq=False)
class Window:
    buffer: Buffer
    mode: Mode
    start: Size  # in the buffer
    stride: int  # from one lane's to the next
    length: int
    depth: int  # so many of the inner loops lie outside it
    offsets: list[Size] = field(default_factory=list)  # of its accesses

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.BOOL if self.mode == "bit" else self.buffer.dtype

    @property
    def is_read(self) -> bool:
        return self.mode != "store"

    @property
    def is_written(self) -> bool:
        return self.mode in ("store", "update")

    def is_repacked(self, lanes: int) -> bool:
        """Whether whole vectors cannot move it, so that it is always copied once more."""
        return self.mode == "bit" or (self.length != self.stride and self.length < lanes)

    def is_dense(self, lanes: int) -> bool:
        """Whether the windows of all lanes are one short run, if need be after that copy."""
        is_packed = self.length == self.stride or self.is_repacked(lanes)
        return is_packed and self.length <= LONGEST_DENSE


def accesses(nest: Nest) -> Iterator[Access]:
    for scalar in nest.scalars():
        if scalar.kind == "load":
            yield Access(scalar.data, scalar.exprs[0], "load", scalar.guard)
        elif scalar.kind == "bit":
            yield Access(scalar.data, scalar.exprs[0], "bit", scalar.guard)
    for store in nest.stores:
        yield Access(store.buffer, store.offset, "update" if nest.kind == "scatter" else "store")
    for reduction in nest.reductions:
        yield from (Access(buffer, offset, "update") for buffer, offset in reduction.partials)


def find(nest: Nest, inner: Sequence[Axis]) -> list[Window]:
    """The lanes lie along the last axis. Each runs the parallel loops `inner`, and then its row."""
    groups: dict[tuple[Buffer, Size, int], list[Window]] = {}
    distinct: dict[tuple[Buffer, Size], Access] = {}
    for access in accesses(nest):  # one tile serves an offset, whatever guards it
        is_first = access[:2] not in distinct
        distinct[access[:2]] = access if is_first else access._replace(guard=None)
    for access in distinct.values():
        if window := _window_of(nest, inner, access):
            key = access.buffer, window.start - sizes.constant_term(window.start), window.depth
            groups.setdefault(key, []).append(window)
    merged = [window for group in groups.values() for window in _merged(group)]
    return [w for w in merged if w.length > 1 and (not w.is_written or _is_own(nest, inner, w))]


def tile_bytes(windows: Sequence[Window], width: int, lanes: int) -> list[int]:
    """Of each window's tile, and then of the room in which any of them may be repacked."""
    tiles = [w.length * width * w.dtype.bytes for w in windows]
    spare = max(((w.length + 1) * lanes * w.dtype.bytes for w in windows), default=0)
    return [-(-size // 64) * 64 for size in (*tiles, spare)]


def _window_of(nest: Nest, inner: Sequence[Axis], access: Access) -> Window | None:
    """The widest that the access makes good use of."""
    lane, offset = nest.axes[-1].name, access.offset
    stride = sizes.slope(offset, lane)
    if not isinstance(stride, int) or stride <= 1:
        return None
    if nest.is_looked_up_along(offset, lane):
        return None
    for depth in range(len(inner) + 1):
        deep = {axis.name: axis.extent for axis in (*inner[depth:], *nest.having("row"))}
        names = {*deep, *(name for name, x in nest.lookups.items() if x.axes & deep.keys())}
        outer = sizes.coefficients(offset, names).get(1, 0)
        low, high = _bounds(nest, offset - outer, access.guard)
        if not (isinstance(low, int) and isinstance(high, int) and low <= high):
            continue
        used = sizes.symbols(offset).union(*(x.axes for x in nest.lookups_in(offset)))
        points = nest.estimate(sizes.product(n for name, n in deep.items() if name in used))
        length = high - low + 1
        is_used = points >= length * _LEAST_USE or len(names) > len(deep)
        if is_used and length <= stride + _WIDEST_GAP:
            return Window(access.buffer, access.mode, outer + low, stride, length, depth, [offset])
    return None


def _bounds(nest: Nest, expr: Size, guard: Scalar | None) -> tuple[Size | None, Size | None]:
    """Where the guard holds. A pad's `within(2*v - 1, n)` rules out v = 0, for example."""
    ranges = {axis.name: axis.extent for axis in nest.axes}
    ranges |= {name: lookup.exprs[0] for name, lookup in nest.lookups.items()}
    ends = {name: (0, n - 1) for name, n in ranges.items() if isinstance(n, int)}
    for entry, size in _conditions(guard):
        name, shift = min(sizes.symbols(entry), default=""), sizes.constant_term(entry)
        step = sizes.slope(entry, name)
        is_plain = isinstance(step, int) and step > 0 and entry == sizes.symbol(name) * step + shift
        if is_plain and name in ends and isinstance(step, int) and isinstance(size, int):
            first, last = ends[name]
            ends[name] = max(first, -(shift // step)), min(last, (size - 1 - shift) // step)
    shifted = {name: sizes.symbol(name) + first for name, (first, _) in ends.items() if first}
    ranges |= {name: max(last - first, 0) + 1 for name, (first, last) in ends.items()}
    return sizes.bounds(sizes.substitute(expr, shifted), ranges)


def _conditions(guard: Scalar | None) -> Iterator[tuple[Size, ...]]:
    if guard and guard.kind == "within":
        yield guard.exprs
    elif guard and guard.data == "and":
        for part in guard.args:
            yield from _conditions(part)


def _merged(group: list[Window]) -> list[Window]:
    """Of windows whose starts differ by constants, those that touch become one."""
    found: list[Window] = []
    for window in sorted(group, key=lambda w: sizes.constant_term(w.start)):
        shift = sizes.constant_term(window.start - found[-1].start) if found else 0
        if found and shift - found[-1].length <= (0 if window.is_written else _WIDEST_GAP):
            found[-1].length = max(found[-1].length, shift + window.length)
            found[-1].offsets += window.offsets
        else:
            found.append(window)
    for window in found:
        if not window.is_written and 1 < window.length < window.stride <= LONGEST_DENSE:
            window.length = window.stride
    return found


def _is_own(nest: Nest, inner: Sequence[Axis], window: Window) -> bool:
    """Whether writing it whole overwrites nothing that is computed elsewhere."""
    names = [axis.name for axis in nest.axes]
    if window.mode == "update":
        steps = sizes.coefficients(window.start, [*names, *nest.lookups])
        steps.pop(1, None)
        is_affine = all(sizes.as_symbol(part) in names for part in steps)
        return is_affine and all(sizes.is_nonnegative(n - window.length) for n in steps.values())
    deep = (*inner[window.depth :], *nest.having("row"))
    counts = (
        sizes.product(axis.extent for axis in deep if axis.name in sizes.symbols(offset))
        for offset in window.offsets
    )
    return sum(counts, start=0) == window.length
