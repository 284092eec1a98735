"""Describes a fusion with attention as the nest of its scores, and one for each other tensor."""

from collections.abc import Sequence

from ...dialects import ops, sizes
from ...dialects.graph import Graph, Value
from ...dialects.sizes import Shape
from ...transforms.analysis.iteration_space import Refusal
from ...transforms.attention import tensor_cores
from .builder import annotated
from .elements import Elements
from .nest import COLUMN, INNER, ROW, Attention, Axis, Buffer, Nest, Scalar, Store, Sum
from .products import factor_nest, point, refuse


def build_nest(body: Graph, in_place: Sequence[int], node: ops.Attention) -> Nest:
    if any(value.node is not node for value in body.outputs):
        raise Refusal("attention has loops of its own")
    _check_types(body, node)
    buffers = {x: Buffer(f"in{i}", x.dtype, x.span) for i, x in enumerate(body.inputs)}
    buffers |= {
        y: Buffer(f"out{i}", y.dtype, y.span, i in in_place) for i, y in enumerate(body.outputs)
    }
    *extents, queries, keys = node.score_shape
    batch = [Axis(f"b{i}", extent, "parallel") for i, extent in enumerate(extents)]
    axes = [*batch, Axis(ROW, queries, "parallel"), Axis(COLUMN, keys, "parallel")]
    elements = Elements(buffers, {axis.name: axis.extent for axis in axes}, refuse)
    every_axis = tuple(sizes.symbol(axis.name) for axis in axes)
    for number, x in enumerate(node.body.inputs[: node.scores]):
        elements.bound[x] = elements.scalar("product", x.dtype, exprs=every_axis, data=number)
    elements.bound.update(zip(node.body.inputs[node.scores :], node.captured, strict=True))

    mask, *rest = (elements.at(value, point(axes)) for value in node.body.outputs)
    weights, rest = rest[: len(node.sums)], rest[len(node.sums) :]
    stores = [Store(Buffer("block", x.dtype, 0), 0, x) for x in (mask, *weights, *rest)]
    results, others = node.outputs[: len(node.sums)], node.outputs[len(node.sums) :]
    for value, scalar in () if node.softmax else zip(others, rest, strict=True):
        if value in buffers:
            stores.append(Store(buffers[value], _offset(value, axes), scalar))
    inner = (value.numel for each in body.nodes for value in each.outputs)
    extremes = [*(x.span for x in buffers.values()), *inner, sizes.product(node.score_shape)]
    nest = Nest(axes, list(buffers.values()), stores, [], elements.lookups, 1, body.hints, extremes)

    def matrix(x: Value, name: str) -> list[Axis]:
        """The axes of an lhs, or else of an rhs."""
        rows, columns = x.shape[-2:]
        free, inner = (rows, columns) if name == ROW else (columns, rows)
        return [*batch, Axis(name, free, "parallel"), Axis(INNER, inner, "parallel")]

    def result(value: Value) -> Nest | None:
        if value not in buffers:
            return None
        own, zero = matrix(value, ROW), Scalar("constant", value.dtype, data=0)
        store = Store(buffers[value], _offset(value, own), zero)
        return annotated(Nest(own, nest.buffers, [store], [], {}, 1, body.hints, extremes))

    scores = tuple(
        (
            factor_nest(nest, buffers, lhs, matrix(lhs, ROW), f"lhs{number}"),
            factor_nest(nest, buffers, rhs, matrix(rhs, COLUMN), f"rhs{number}"),
        )
        for number, (lhs, rhs) in enumerate(node.pairs)
    )
    sums = tuple(
        Sum(axis, scalar, factor_nest(nest, buffers, x, matrix(x, COLUMN), "rows"), result(y))
        for axis, scalar, x, y in zip(node.sums, weights, node.rows, results, strict=True)
        if node.softmax or y in buffers
    )
    logits, statistics = (rest[0], tuple(map(result, others))) if node.softmax else (None, ())
    nest.attention = Attention(scores, sums, mask, logits, statistics, node.zeros)
    return annotated(nest)


def _check_types(body: Graph, node: ops.Attention) -> None:
    if body.target.is_gpu:
        factors = [*(x for pair in node.pairs for x in pair), *node.rows]
        depths = [x.shape[-1] for x in (*(lhs for lhs, _ in node.pairs), *node.rows)]
        if reason := tensor_cores.obstacle(body.target, {x.dtype for x in factors}, depths):
            raise Refusal(reason)
    elif not node.softmax:
        sums = zip(node.sums, node.outputs, strict=False)
        if any(axis == "keys" and y.dtype is not node.accumulator for axis, y in sums):
            raise Refusal(f"a CPU adds a sum over keys up in its result, in {node.accumulator}")


def _offset(value: Value, axes: list[Axis]) -> sizes.Size:
    index: Shape = point(axes)
    return sizes.flatten(index, value.strides, {axis.name: axis.extent for axis in axes})
