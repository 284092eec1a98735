"""Verifies what lies between a `melt.start` and its `melt.wait`, which no one operation can see."""

from . import ops
from .diagnostics import Diagnostic
from .graph import Graph, Node, Value


def verify(graph: Graph) -> None:
    """Each start has one wait. Until then nothing writes its memory, or reads what it writes."""
    pending: dict[Value, Node] = {}  # the starts, by their tokens
    waits = ops.waits(graph)
    buffers = graph.buffers() if graph.all(ops.Start) else {}

    def under(values: list[Value]) -> set[Value]:
        return {buffers[value] for value in values}

    for node in graph.nodes:
        if isinstance(node, ops.Wait):
            start = pending.pop(node.inputs[0], None)
            if start is None:
                raise Diagnostic("'melt.wait' needs the token of a pending start", node.loc)
            if node.inputs[1:] not in ([], start.inputs):
                raise Diagnostic("'melt.wait' must hold the operands of its start", node.loc)
        elif not isinstance(node, ops.Alias):
            for start in pending.values():
                if under(_written(start, waits)) & under(node.inputs):
                    message = "uses the result of a collective before its wait"
                    raise Diagnostic(f"'melt.{node.op}' {message}", node.loc)
                if under(start.inputs) & under(_written(node, waits)):
                    message = "overwrites the operand of a collective before its wait"
                    raise Diagnostic(f"'melt.{node.op}' {message}", node.loc)
        if isinstance(node, ops.Start):
            pending[node.output] = node
    for start in pending.values():
        raise Diagnostic("'melt.start' has no wait", start.loc)


def _written(node: Node, waits: dict[Node, ops.Wait]) -> list[Value]:
    if isinstance(node, ops.Store):
        return node.inputs[:1]
    return waits.get(node, node).destinations
