"""Running sums and products, which a sweep carries along its row."""

from ..emitter import functions
from ..emitter.lanes import Emitter, Lanes
from ..emitter.reductions import REDUCERS
from ..emitter.scope import Scope
from ..nests.nest import Scalar


def start(emit: Emitter, scan: Scalar, width: int) -> Lanes:
    return REDUCERS[scan.data].start(emit, scan.dtype, width)[0]


def advance(point: Scope, scan: Scalar, total: Lanes) -> Lanes:
    """Give the point its value, from the `total` before it. Returns the total after it."""
    emit, fn, width = point.emit, REDUCERS[scan.data].fn, point.width
    x = emit.splat(point.value(scan.args[0]), width)
    if not point.nest.is_along_rows or width == 1:  # each lane has a row of its own
        point.values[scan] = functions.apply(fn, total, x)
        return point.values[scan]
    neutral = start(emit, scan, width)
    for shift in (1 << step for step in range(width.bit_length() - 1)):
        earlier = emit.shuffle(neutral, x, range(width - shift, 2 * width - shift))
        x = functions.apply(fn, earlier, x)
    point.values[scan] = functions.apply(fn, total, x)
    return functions.apply(fn, total, emit.shuffle(x, x, [width - 1] * width))
