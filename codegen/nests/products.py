"""Describes a fusion with matrix products as the nest of its epilogue, and one for each factor.

The axes are the product's own, whatever shapes the rest of the fusion has. So if a 512x768 result
is reshaped to 2x256x12x64, an element of that is at (m // 256, m % 256, n // 64, n % 64).
"""

from collections.abc import Sequence
from dataclasses import replace

from ...dialects import ops, sizes
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape
from ...transforms.analysis import layout
from ...transforms.analysis.iteration_space import IterationSpace, Refusal
from .builder import NestBuilder, annotated
from .elements import Elements
from .nest import COLUMN, INNER, INNER_PART, ROW, Axis, Buffer, Nest, Products, Scalar, Store


def build_nest(
    body: Graph, in_place: Sequence[int], space: IterationSpace, anchors: list[Node]
) -> Nest:
    contracts = body.all(ops.Contract)
    first = contracts[0]
    if any(node.partial and node.kind != "sum" for node in body.all(ops.Reduce)):
        raise Refusal("an epilogue reduces columns only by sums")
    batch = [Axis(f"b{i}", extent, "parallel") for i, extent in enumerate(first.batch)]
    parts = [Axis(INNER_PART, first.output.shape[0], "parallel")] if first.partial else []
    rows = Axis(ROW, first.extents[0], "split" if space.split else "parallel")
    columns = Axis(COLUMN, first.extents[2], "parallel" if space.rows is None else "row")
    builder = EpilogueBuilder(body, in_place, [*parts, *batch, rows, columns])
    stored = [node for node in anchors if node not in contracts or node.output in body.outputs]
    nest = annotated(builder.results(space, stored))

    factors: dict[tuple[Value, bool], Nest] = {}
    for node in contracts:
        for operand, is_lhs in ((node.lhs, True), (node.rhs, False)):
            if (operand, is_lhs) not in factors:
                number = sum(side == is_lhs for _, side in factors)
                free = replace(rows if is_lhs else columns, role="parallel")
                axes = [*batch, free, Axis(INNER, first.extents[1], "parallel")]
                name = f"{'lhs' if is_lhs else 'rhs'}{number}"
                factors[operand, is_lhs] = factor_nest(nest, builder.buffers, operand, axes, name)
    position = list(factors).index
    pairs = tuple((position((n.lhs, True)), position((n.rhs, False))) for n in contracts)
    count = body.estimate(sizes.product(axis.extent for axis in parts))
    nest.products = Products(pairs, tuple(factors.values()), first.chain or 0, first.dot, count)
    return nest


def point(axes: Sequence[Axis]) -> Shape:
    return tuple(0 if axis.extent == 1 else sizes.symbol(axis.name) for axis in axes)


def refuse(value: Value, index: Shape) -> Scalar:
    """For an operand's element that a reduction or another product would have to give."""
    raise Refusal("a product reads each element of its operands many times")


def factor_nest(
    nest: Nest, buffers: dict[Value, Buffer], operand: Value, axes: list[Axis], name: str
) -> Nest:
    *outer, free, inner = point(axes)
    index = (*outer, free, inner) if axes[-2].name == ROW else (*outer, inner, free)
    return operand_nest(nest, buffers, operand, axes, index, name)


def operand_nest(
    nest: Nest,
    buffers: dict[Value, Buffer],
    operand: Value,
    axes: list[Axis],
    index: Shape,
    name: str,
) -> Nest:
    """Its one store has the operand's element at `index`."""
    elements = Elements(buffers, {axis.name: axis.extent for axis in axes}, refuse)
    store = Store(Buffer(name, operand.dtype, 0), 0, elements.at(operand, index))
    own = Nest(axes, nest.buffers, [store], [], elements.lookups, 1, nest.hints, nest.extremes)
    return annotated(own)


class EpilogueBuilder(NestBuilder):
    def _index(self, node: Node, shape: Shape, per_row: bool) -> Shape:
        axes = [axis for axis in self.axes if not (per_row and axis.role == "row")]
        extents = tuple(axis.extent for axis in axes)
        position = sizes.dot(point(axes), sizes.row_major(extents))
        order = layout.iteration(self.body, node)[1]
        index = sizes.unflatten(position, tuple(shape[axis] for axis in order), self.ranges)
        return tuple(index[order.index(axis)] for axis in range(len(shape)))

    def _finished(self, value: Value, index: Shape) -> Scalar:
        node = value.node
        if not isinstance(node, ops.Bilinear):
            return super()._finished(value, index)
        own = point(self.axes)
        if isinstance(node, ops.Windowed):  # whose axes the nest merges
            index = (sizes.flatten(index, value.strides, self.ranges),)
            own = (sizes.dot(own, sizes.row_major(node.matrix)),)
        if index != own and not self._agree(index, own):
            raise Refusal("the consumer reads the producer's elements in another order")
        number = self.body.all(ops.Bilinear).index(node)
        every_axis = tuple(sizes.symbol(axis.name) for axis in self.axes)
        return self.elements.scalar("product", value.dtype, exprs=every_axis, data=number)
