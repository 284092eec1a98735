"""Writes the transform of a frozen filter for Winograd's method as ordinary work."""

import math
from collections.abc import Sequence

from ...dialects import dtypes, ops
from ...dialects.builder import Builder
from ...dialects.cook_toom import matrix
from ...dialects.graph import Node, Value
from ...dialects.machines import Cpu
from ..analysis import layout
from ..form_convolutions import direct_chain


def transform_filter(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    """A rule. It also chooses the tiles anew, since the filter's transform now costs only bytes."""
    machine = b.graph.target.machine
    if not (isinstance(node, ops.Convolve) and node.winograd and isinstance(machine, Cpu)):
        return None
    _, filter_, *given = inputs
    frozen = [b.graph.inputs[i] for i in b.graph.frozen or ()]
    is_plain = filter_.dtype is node.accumulator and filter_.shape[0] == 1 and not node.transposed
    if given or not is_plain or layout.under_views(filter_)[0] not in frozen:
        return None
    result = node.clone(inputs)
    result.winograd = min((0, 2, 4), key=lambda side: _time(b, machine, node, side))
    if result.winograd:
        result.inputs.append(_transformed(b, filter_, result.winograd))
    else:
        result.chain = direct_chain(9)
    return b.add(result)


def _time(b: Builder, machine: Cpu, node: ops.Convolve, side: int) -> float:
    """In multiply-adds, for each pair of a channel and a column. Reading overlaps with them."""
    batch, height, width, _ = map(b.graph.estimate, node.output.shape)
    _, columns, channels, *_ = node.filter_shape
    if side == 0:
        return 9 * max(batch * height * width, machine.streaming_cost)
    tiles = batch * -(-height // side) * -(-width // side)
    transforms = tiles / min(columns, machine.usual_channels) + tiles / channels
    work = tiles + machine.convolution.transform * transforms
    return (side + 2) ** 2 * max(work, machine.streaming_cost)


def _transformed(b: Builder, filter_: Value, side: int) -> Value:
    """`G g G'` for each column and channel, as planes x channels x columns.

    Sums of integers must be exact. So a filter of them gives NaNs, on which a kernel falls back to
    the direct method.
    """
    _, columns, channels, *_ = filter_.shape
    taps = b.permute(b.reshape(filter_, (columns, channels, 3, 3)), [2, 3, 1, 0])
    planes = b.cast(taps, dtypes.F64)
    for axis in (0, 1):
        pieces = [b.slice(planes, axis, tap, 1) for tap in range(3)]
        rows = [_combination(b, pieces, list(map(float, row))) for row in matrix("filter", side)]
        planes = b.concat(rows, axis)
    fractions = b.elementwise("ne", b.elementwise("floor", taps), taps)
    (has_fraction,) = b.reduce("max", b.cast(fractions, dtypes.I32), range(taps.rank))
    is_inexact = b.broadcast(b.cast(has_fraction, dtypes.BOOL), planes.shape)
    result = b.elementwise("where", is_inexact, b.cast(planes, filter_.dtype), math.nan)
    return b.reshape(result, ((side + 2) ** 2, channels, columns))


def _combination(b: Builder, pieces: list[Value], weights: list[float]) -> Value:
    first, *others = (b.elementwise("mul", x, w) for x, w in zip(pieces, weights, strict=True) if w)
    for term in others:
        first = b.elementwise("add", first, term)
    return first
