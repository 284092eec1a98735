"""*Resolves* each `melt.place`: into an alias if its memory exists already, or else into a copy."""

from collections.abc import Sequence

from ...dialects import ops, sizes, table
from ...dialects.builder import Builder, rewrite
from ...dialects.graph import Graph, Node, Value
from .. import writes
from ..analysis import aliases


def resolve(graph: Graph, counterparts: dict[Value, Value] | None = None) -> Graph:
    """A graph in which every remaining place is a copy, and no view reaches the host."""
    claims: dict[Value, int] = {}

    def place(b: Builder, x: Value, wanted: Value, owner: int | None) -> Value:
        if found := aliases.as_alias(x, wanted):
            tensor, offset = found
            if owner is None or _claim(aliases.base(tensor), wanted, owner, claims):
                return b.alias(tensor, wanted.shape, wanted.strides, offset)
        if not x.is_generated:
            return b.add(writes.copy_by_aten(x, wanted))[0]
        copy = b.place(x, wanted.strides, owner)
        if owner is not None:
            claims[copy] = owner
        return copy

    def in_memory(b: Builder, x: Value) -> Value:
        return place(b, x, x, None) if x.node and x.node.role == "view" else x

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if isinstance(node, ops.Place):
            return [place(b, inputs[0], node.output, node.owner)] if node.order is None else None
        if isinstance(node, ops.Concat) and graph.target.is_gpu:
            return [_in_stages(b, inputs, node)] if len(inputs) > _most_parts(b) else None
        if isinstance(node, ops.Scatter):
            return b.copy(node, [place(b, inputs[0], node.output, None), *inputs[1:]])
        if node.role in ("memory", "host") or isinstance(node, ops.UnpackBits):
            return b.copy(node, [in_memory(b, x) for x in inputs])
        return None

    result = rewrite(graph, rule, counterparts)
    result.outputs = [in_memory(Builder(result), x) for x in result.outputs]
    result.prune()
    return result


def _most_parts(b: Builder) -> int:
    return b.graph.target.machine.most_kernel_operands - 1


def _in_stages(b: Builder, parts: list[Value], node: ops.Concat) -> Value:
    """A concatenation of more parts than a launch has parameters for."""
    most = _most_parts(b)
    while len(parts) > most:
        parts = [b.concat(parts[i : i + most], node.axis) for i in range(0, len(parts), most)]
    return b.copy(node, parts)[0]


def _claim(base: Value, wanted: Value, owner: int, claims: dict[Value, int]) -> bool:
    """Whether `wanted` may take the storage of `base` for its own."""
    if base.node is None or isinstance(base.node, ops.Global):
        return False
    is_retyped = isinstance(base.node, ops.Call) and base.node.target in (
        table.RETYPE,
        table.AS_REAL,
    )
    if is_retyped and base.dtype.is_generated and aliases.is_foreign(*base.node.inputs):
        return False
    is_whole = sizes.is_nonnegative(wanted.span - base.span)
    return is_whole and claims.setdefault(base, owner) == owner
