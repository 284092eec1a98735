"""Verifies what lies between a `melt.start` and its `melt.wait`, which no one operation can see."""

from .diagnostics import Diagnostic
from .graph import Graph, Node, Value


def verify(graph: Graph) -> None:
    """Each start has one wait. Until then nothing writes its memory, or reads what it writes."""
    memory: dict[Value, Value] = {}
    flying: dict[Value, Node] = {}  # the starts, by their tokens
    waits = graph.waits()

    def under(values: list[Value]) -> set[Value]:
        return {memory.get(value, value) for value in values}

    for node in graph.nodes:
        if node.op == "wait":
            start = flying.pop(node.inputs[0], None)
            if start is None:
                raise Diagnostic("'melt.wait' needs the token of a start in flight", node.loc)
            if node.inputs[1:] not in ([], start.inputs):
                raise Diagnostic("'melt.wait' must hold the operands of its start", node.loc)
        elif node.op != "alias":
            for start in flying.values():
                if under(_written(start, waits)) & under(node.inputs):
                    message = "uses the result of a collective before its wait"
                    raise Diagnostic(f"'melt.{node.op}' {message}", node.loc)
                if under(start.inputs) & under(_written(node, waits)):
                    message = "overwrites the operand of a collective before its wait"
                    raise Diagnostic(f"'melt.{node.op}' {message}", node.loc)
        if node.op == "start":
            flying[node.output] = node
        for value, holder in zip(node.outputs, node.holders, strict=False):
            memory[value] = memory.get(holder, holder)
    for start in flying.values():
        raise Diagnostic("'melt.start' has no wait", start.loc)


def _written(node: Node, waits: dict[Node, Node]) -> list[Value]:
    if node.op == "store":
        return node.inputs[:1]
    return waits.get(node, node).destinations
