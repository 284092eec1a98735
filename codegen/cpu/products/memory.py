"""Loads for the nests of a product, whose axes are not cut to suit their reshapes."""

from ....dialects import sizes
from ....dialects.sizes import Size
from ...emitter.lanes import Lanes
from ...emitter.scope import Scope, below
from ...nests.nest import Buffer
from ..memory import CpuMemory

_WIDEST = 2  # vectors that are loaded to pick the lanes of one from


class ShufflingMemory(CpuMemory):
    """Sees that `k // 32` is alike in 16 lanes, and that `k // 2` takes 8 elements twice each.

    That holds since vectors start at multiples of their width. Anything else is gathered.
    """

    def load(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        ranges = {axis.name: axis.extent for axis in scope.nest.axes}
        if guard is not None and sizes.is_below(offset, buffer.span, ranges):
            guard = None  # it would read nothing that it must not
        pattern = None if scope.stride(offset) in (0, 1) else _lane_pattern(scope, offset)
        if pattern is None or max(pattern) - min(pattern) >= _WIDEST * scope.width:
            return super().load(scope, buffer, offset, guard)
        emit, first = self.emit, scope.first(offset + min(pattern))
        count = 1 << (max(pattern) - min(pattern)).bit_length()
        pointer = self.pointers[buffer].at(first)
        if count == 1 and guard is None:
            return pointer.read()
        is_exact = guard is None and scope.mask is None and max(pattern) - min(pattern) == count - 1
        if is_exact:
            elements = pointer.read(count)
        else:  # whatever lies in the buffer may be read
            count = max(count, 2)
            places = first + emit.iota(first.dtype, count)
            elements = pointer.read(count, below(places, scope.first(buffer.span)))
        if pattern == list(range(count)):
            return elements
        return emit.shuffle(elements, elements, [n - min(pattern) for n in pattern])


def _lane_pattern(scope: Scope, offset: Size) -> list[int] | None:
    """How far each lane's element is from the first lane's, if that is always the same."""
    if scope.lane is None or scope.nest.lookups_in(offset):
        return None
    ranges: dict[str, Size] = {axis.name: axis.extent for axis in scope.nest.axes}
    ranges |= {"lane": scope.width, "vector": ranges[scope.lane]}
    lane = sizes.symbol("vector") * scope.width + sizes.symbol("lane")
    split = sizes.substitute(offset, {scope.lane: lane}, ranges)
    gap = split - sizes.substitute(split, {"lane": 0}, ranges)
    if sizes.symbols(gap) - {"lane"}:
        return None
    return [sizes.estimate(gap, {"lane": number}) for number in range(scope.width)]
