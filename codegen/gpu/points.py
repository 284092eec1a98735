"""From a thread's position among the vectors of some axes to the scope that it works in."""

from ...dialects import sizes
from ...dialects.sizes import Size
from ..emitter.lanes import Lanes
from ..emitter.scope import Scope, below, exact, unflatten
from ..nests.nest import Axis
from . import accesses
from .schedule import Mapping


def locate(scope: Scope, axes: list[Axis], width: int, position: Lanes) -> Scope:
    """The scope at a row-major `position` in `axes`."""
    last = scope.nest.axes[-1]
    counts = [sizes.maximum(n, 1) for n in accesses.counts(scope.nest, axes, width)]
    index = dict(zip(axes, unflatten(scope, position, counts), strict=True))
    inner = scope.at(**{axis.name: i for axis, i in index.items()})
    if last in index:
        inner = inner.lanes(last.name, exact("mul", index[last], width), width, scope.mask)
    return inner


def strided(
    scope: Scope, axes: list[Axis], mapping: Mapping, start: Lanes, step: Size, round_: Size
) -> list[Scope]:
    """A thread's points, `step` apart. All threads together cover `round_` positions at a time."""
    total = sizes.product(accesses.counts(scope.nest, axes, mapping.width))
    is_even = total != 0 and sizes.exact_div(total, round_) is not None
    found = []
    for k in range(mapping.unroll):
        position = exact("add", start, scope.first(k * step))
        point = locate(scope, axes, mapping.width, position)
        is_inside = is_even or (
            mapping.is_resident and sizes.is_nonnegative(total - (k + 1) * step)
        )
        is_inside &= mapping.skew is None
        found.append(point if is_inside else point.only_if(below(position, scope.first(total))))
    return found


def skewed(scope: Scope, mapping: Mapping, start: Lanes) -> Lanes:
    """`start`, moved back by as many vectors as the row begins past a sector's first."""
    if mapping.skew is None:
        return start
    vectors = scope.first(mapping.skew.start) >> mapping.width.bit_length() - 1
    return exact("sub", start, vectors & mapping.skew.period - 1)
