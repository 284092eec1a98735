from collections.abc import Sequence
from dataclasses import dataclass

from ..dialects import ops, sizes
from ..dialects.builder import Builder, constant_of, rewrite
from ..dialects.graph import Graph, Node, Value, is_index
from .base import GraphPass


@dataclass(frozen=True)
class Simplify(GraphPass):
    """Fold views and casts, merge duplicates and drop dead code.

    It runs before layouts are assigned, and builds each operation anew, so that `Builder` folds it:

        %t = "melt.view"(%x) {map = ["d1", "d0"]}
        %y = "melt.view"(%t) {map = [3, "d0"]}
    becomes
        %y = "melt.view"(%x) {map = ["d0", 3]}

    It also knows these identities:

        x + scatter_add(0, y)   ->  scatter_add(x, y)     a tied embedding's gradient
        cat(chunk(x, n, a), b)  ->  a view of x           as around an all_gather or reduce_scatter
    """

    name = "simplify"

    def transform(self, graph: Graph) -> Graph:
        users = graph.users()

        def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if isinstance(node, ops.Elementwise) and node.fn == "add":
                for side in (0, 1):
                    is_private = len(users[node.inputs[side]]) == 1 and inputs[0] is not inputs[1]
                    if is_private and (merged := _accumulate(b, inputs[side], inputs[1 - side])):
                        return [merged]
            return [folded] if (folded := _refold(b, node, inputs)) else None

        return rewrite(graph, rule)


def _refold(b: Builder, node: Node, inputs: list[Value]) -> Value | None:
    match node:
        case ops.View():
            return b.view(inputs[0], node.output.shape, node.map)
        case ops.Reshape():
            return b.reshape(inputs[0], node.output.shape)
        case ops.Pad():
            return b.pad(inputs[0], node.output.shape, node.map, node.value)
        case ops.Concat():
            return _as_view(b, node, inputs) or b.concat(inputs, node.axis)
        case ops.Cast():
            return b.cast(inputs[0], node.output.dtype)
        case ops.Elementwise():
            return b.elementwise(node.fn, *inputs)
    return None


def _as_view(b: Builder, node: ops.Concat, parts: list[Value]) -> Value | None:
    """Equal chunks of one tensor, joined along another axis, are a view with an axis more."""
    views = [x.node for x in parts if isinstance(x.node, ops.View)]
    if len(views) < max(len(parts), 2) or len({(v.input, v.output.shape) for v in views}) > 1:
        return None
    source, shape, axis = views[0].input, parts[0].shape, node.axis
    first, second = views[0].map, views[1].map
    steps = [late - early for early, late in zip(first, second, strict=True)]
    is_even = all(
        view.map == tuple(a + k * step for a, step in zip(first, steps, strict=True))
        for k, view in enumerate(views)
    )
    is_forward = all(sizes.is_nonnegative(step) for step in steps)
    is_whole = source.numel == node.output.numel and not any(map(is_index, sizes.symbols(*steps)))
    if not (is_even and is_forward and is_whole):
        return None
    names = sizes.dims(len(shape) + 1)
    moved = {f"d{a}": names[a + 1] for a in range(axis, len(shape))}
    index = [
        sizes.substitute(a, moved) + names[axis] * s for a, s in zip(first, steps, strict=True)
    ]
    stacked = b.view(source, (*shape[:axis], len(parts), *shape[axis:]), index)
    return b.reshape(stacked, node.output.shape)


def _accumulate(b: Builder, sparse: Value, dense: Value) -> Value | None:
    node = sparse.made_by(ops.Scatter)
    if not node or node.combine != "add" or constant_of(node.base) != 0:
        return None
    if node.may_fail:  # it has to stay where it is
        return None
    return b.scatter(dense, node.source, node.indices, node.map, "add")
