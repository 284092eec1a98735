"""Which values share memory. The answer sharpens as a function goes down the pipeline.

                                               memory_of   base    Graph.buffers
    %a = call ...                              %a          %a      %a
    %t = view %a, transposed                   %a
    %p = place %t, with transposed strides     %a
    %c = place %t, row-major                   %c
    %r = alias %a                              %a          %a      %a
    %y = fusion %r, into %a                                %y      %a

Before `fuse`, `memory_of` predicts whose memory a value will use. `fuse` leaves no view outside a
kernel, and then each value is a *base* or an alias of one. `plan-memory` puts bases into *buffers*,
one after another. The verifier needs those too, so they are a method of the graph.
"""

from ...dialects import ops
from ...dialects.graph import Node, Value
from ...dialects.sizes import Size
from . import layout


def base(value: Value) -> Value:
    """The value under all aliases: an argument, or a result that has elements of its own."""
    while isinstance(value.node, ops.Alias):
        value = value.node.input
    return value


def starts_at_base(value: Value) -> bool:
    while isinstance(value.node, ops.Alias) and value.node.offset == 0:
        value = value.node.input
    return not isinstance(value.node, ops.Alias)


def as_alias(value: Value, wanted: Value) -> tuple[Value, Size] | None:
    """The tensor and the offset at which `value` already lies with the strides of `wanted`."""
    tensor, where = layout.under_views(value)
    return (tensor, where.offset) if where and where.matches(wanted) else None


def memory_of(value: Value, through_copies: bool = False) -> Value:
    """The value under all views, aliases, and places that need no copy."""
    while (node := value.node) and (node.role == "view" or isinstance(node, ops.Alias | ops.Place)):
        if isinstance(node, ops.Place) and not (through_copies or as_alias(node.input, value)):
            break
        value = node.inputs[0]
    return value


def may_capture(node: Node) -> bool:
    """Whether it may keep an operand or a result, as an operator that we do not know may."""
    return isinstance(node, ops.Call) and not node.is_library


def is_foreign(*values: Value) -> bool:
    """Whether one has a type that we do not know, between which and others a call may be a view."""
    return any(value.dtype.kind == "foreign" for value in values)


def untied_operands(node: Node) -> list[Value]:
    """The operands that a kernel computes from. A *tied* one is only updated: a scatter's base."""
    return node.inputs[1:] if isinstance(node, ops.Scatter) else node.inputs


def tied_operands(node: Node) -> dict[int, int]:
    """For the positions of a fusion's results, those of the operands that they are tied to."""
    if node.body is None:
        return {}
    scatters = enumerate(value.made_by(ops.Scatter) for value in node.body.outputs)
    return {i: node.body.inputs.index(scatter.base) for i, scatter in scatters if scatter}
