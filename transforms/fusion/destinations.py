"""Decides which `melt.place` operations are copies, and which only name memory that exists."""

from collections.abc import Sequence

from ...dialects import ops, sizes, table
from ...dialects.builder import Builder, rewrite
from ...dialects.graph import Graph, Node, Tagged, Value
from ..analysis import layout


def resolve(graph: Graph, counterparts: dict[Value, Value] | None = None) -> Graph:
    """A graph in which every remaining place is a copy, and no view reaches the host."""
    claims: dict[Value, int] = {}

    def place(b: Builder, x: Value, wanted: Value, owner: int | None) -> Value:
        base, where = layout.under_views(x)
        if (
            where
            and where.matches(wanted)
            and (owner is None or _claim(base, wanted, owner, claims))
        ):
            return b.alias(base, wanted.shape, wanted.strides, where.offset)
        if x.dtype.is_generated:
            copy = b.place(x, wanted.strides, owner)
            if owner is not None:
                claims[copy] = owner
            return copy
        # No kernel handles this type, so ATen copies it. Only calls make views of it.
        args = (Tagged("operand", 0), tuple(Tagged("size", str(s)) for s in wanted.strides))
        return b.add(ops.Call([x], [wanted.like()], target=table.COPY, args=args))[0]

    def in_memory(b: Builder, x: Value) -> Value:
        return place(b, x, x, None) if x.node and x.node.role == "view" else x

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.op == "place" and "order" in node.attrs:
            return None
        if node.op == "place":
            return [place(b, inputs[0], node.output, node.attrs.get("owner"))]
        if node.op == "scatter":
            return b.copy(node, [place(b, inputs[0], node.output, None), *inputs[1:]])
        if node.role in ("memory", "host") or node.op == "unpack_bits":
            return b.copy(node, [in_memory(b, x) for x in inputs])
        return None

    result = rewrite(graph, rule, counterparts)
    result.outputs = [in_memory(Builder(result), x) for x in result.outputs]
    result.prune()
    return result


def _claim(base: Value, wanted: Value, owner: int, claims: dict[Value, int]) -> bool:
    """Whether `wanted` may take the storage of `base` for its own."""
    base = layout.under_aliases(base)
    if base.node is None or base.op == "global":
        return False
    # A call on a type that we do not know may be a view.
    if base.dtype.is_generated and any(x.dtype.kind == "foreign" for x in base.node.inputs):
        return False
    is_whole = sizes.is_nonnegative(wanted.span - base.span)
    return is_whole and claims.setdefault(base, owner) == owner
