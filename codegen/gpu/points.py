"""From a thread's position among the vectors of some axes to the scope that it works in."""

from ...dialects import sizes
from ...dialects.sizes import Size
from ..emitter.lanes import Lanes
from ..emitter.scope import Scope, below, exact, unflatten
from ..nests.loops import Axis
from . import mapping
from .mapping import Mapping


def locate(scope: Scope, axes: list[Axis], width: int, position: Lanes) -> Scope:
    """The scope at a row-major `position` in `axes`."""
    last = scope.nest.axes[-1]
    counts = [sizes.maximum(n, 1) for n in mapping.counts(scope.nest, axes, width)]
    index = dict(zip(axes, unflatten(scope, position, counts), strict=True))
    inner = scope.at(**{axis.name: i for axis, i in index.items()})
    if last in index:
        inner = inner.lanes(last.name, exact("mul", index[last], width), width, scope.mask)
    return inner


def strided(
    scope: Scope, axes: list[Axis], how: Mapping, start: Lanes, step: Size, round_: Size
) -> list[Scope]:
    """A thread's points, `step` apart. All threads together cover `round_` positions at a time."""
    total = sizes.product(mapping.counts(scope.nest, axes, how.width))
    is_even = total != 0 and sizes.exact_div(total, round_) is not None
    found = []
    for k in range(how.unroll):
        position = exact("add", start, scope.first(k * step))
        point = locate(scope, axes, how.width, position)
        is_inside = is_even or (how.is_resident and sizes.is_nonnegative(total - (k + 1) * step))
        is_inside &= how.skew is None
        found.append(point if is_inside else point.only_if(below(position, scope.first(total))))
    return found


def skewed(scope: Scope, how: Mapping, start: Lanes) -> Lanes:
    """`start`, moved back by as many vectors as the row begins past a sector's first."""
    if how.skew is None:
        return start
    vectors = scope.first(how.skew.start) >> how.width.bit_length() - 1
    return exact("sub", start, vectors & how.skew.period - 1)
