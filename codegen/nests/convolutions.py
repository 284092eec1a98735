"""Describes a fusion with a convolution as the nest of its epilogue, and one for each operand.

The epilogue sees the result as a matrix. That of a convolution has a row for each position, and
that of a filter's gradient has a row for each column of each group.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from ...dialects import ops, sizes
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape, Size
from ...transforms.analysis.iteration_space import IterationSpace, Refusal
from .builder import annotated
from .nest import CHANNEL, COLUMN, FILTER_AXES, INNER_PART, POSITIONS, ROW, Axis, Convolution, Nest
from .products import EpilogueBuilder, operand_nest, point

_Index = Callable[..., Shape]  # from a point of a factor to the element of its operand


def build_nest(
    body: Graph, in_place: Sequence[int], space: IterationSpace, anchors: list[Node]
) -> Nest:
    node, *others = body.all(ops.Windowed)
    if others:
        raise Refusal("a convolution shares its kernel with no other")
    if any(each.kind not in ("sum", "welford") for each in body.all(ops.Reduce)):
        raise Refusal("a convolution's epilogue reduces only by sums and variances")
    *parts, rows, columns = node.matrix
    axes = [Axis(INNER_PART, extent, "parallel") for extent in parts]
    axes += (
        Axis(ROW, rows, "split" if space.split else "parallel"),
        Axis(COLUMN, columns, "parallel"),
    )
    builder = EpilogueBuilder(body, in_place, axes)
    stored = [each for each in anchors if each is not node or node.output in body.outputs]
    nest = annotated(builder.results(space, stored))

    def factor(name: str, operand: Value, extents: Mapping[str, Size], index: _Index) -> Nest:
        own = [Axis(axis, extent, "parallel") for axis, extent in extents.items()]
        return operand_nest(nest, builder.buffers, operand, own, index(*point(own)), name)

    groups, width, channels, *taps = node.filter_shape
    ranges = dict(zip(FILTER_AXES, (groups, width, channels, math.prod(taps)), strict=True))
    if node.is_depthwise:
        ranges |= {"group": 1, "column": groups * width}

    def in_filter(group: Size, column: Size, channel: Size, tap: Size) -> Shape:
        own = (
            sizes.unflatten(column, (groups, width), ranges)
            if node.is_depthwise
            else (group, column)
        )
        return *own, channel, *sizes.unflatten(tap, tuple(taps), ranges)

    def in_narrow_groups(*index: Size) -> Shape:
        *position, channel, column = index
        return *position, sizes.floordiv(column, width, ranges) * channels + channel

    if node.is_depthwise:
        extents = _extents(node.image) | {CHANNEL: channels, "column": groups * width}
        image = factor("image", node.image, extents, in_narrow_groups)
    else:
        image = factor("image", node.image, _extents(node.image), lambda *index: index)
    if isinstance(node, ops.Convolve):
        other = factor("filter", node.filter, ranges, in_filter)
    else:
        other = factor("gradient", node.features, _extents(node.features), lambda *index: index)
    transformed = None
    for planes in node.inputs[2:]:
        extents = dict(zip(("plane", CHANNEL, "column"), planes.shape, strict=True))
        transformed = factor("transformed", planes, extents, lambda *index: index)
    nest.convolution = Convolution(
        transformed=transformed,
        factors=(image, other),
        windows=node.windows,
        groups=1 if node.is_depthwise else groups,
        columns=groups * width if node.is_depthwise else width,
        channels=channels,
        is_depthwise=node.is_depthwise,
        winograd=node.winograd,
        chain=node.chain if isinstance(node, ops.Convolve) else None,
        parts=body.estimate(sizes.product(parts)),
    )
    return nest


def _extents(image: Value) -> dict[str, Size]:
    names = (POSITIONS[0], *POSITIONS[2 - image.rank :], CHANNEL)
    return dict(zip(names, image.shape, strict=True))
