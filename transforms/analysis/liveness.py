"""Between which steps of a fused function each tensor's memory is needed."""

from dataclasses import dataclass

import numpy as np

from ...dialects import ops, table
from ...dialects.graph import Graph, Node, Value
from .layout import under_aliases


@dataclass
class Storage:
    """The memory under a value and its aliases, and the steps between which it is needed."""

    first: int
    last: int
    is_ours: bool  # nothing outside the program can see it, so it may be overwritten once dead
    is_returned: bool = False


class Lives:
    """`bytes` are those live at each step. `updates` maps a base to the scatter that ends it."""

    def __init__(self, graph: Graph) -> None:
        end, waits = len(graph.nodes), ops.waits(graph)
        self.storages = {value: Storage(0, -1, False) for value in graph.inputs}
        for step, node in enumerate(graph.nodes):
            if node.op == "alias":
                continue
            is_opaque = node.op == "call" and not table.is_library(node.attrs["target"])
            for value in held(node)[node.op == "store" :]:
                storage = self.storages[under_aliases(value)]
                storage.last = step
                storage.is_ours &= not is_opaque  # it might keep the tensor, or return a view
                if is_opaque and any(x.dtype.kind == "foreign" for x in (value, *node.outputs)):
                    storage.last = end
            for value in waits.get(node, node).outputs:
                is_ours = not is_opaque and node.op != "global"
                self.storages.setdefault(value, Storage(step, step, is_ours)).last = step
        for value in map(under_aliases, graph.outputs):
            self.storages[value].is_returned = True
            if value.node:
                self.storages[value].last = end
        self.updates: dict[Value, Value] = {}
        for step, node in enumerate(graph.nodes):
            for position, tied in tied_operands(node).items():
                base = node.inputs[tied]
                if base.op != "alias" and self.storages[base].last == step:
                    self.updates[base] = node.outputs[position]
        self.bytes = np.zeros(end + 1, np.int64)
        for value, storage in self.storages.items():
            if value.node:
                self.bytes[storage.first : storage.last + 1] += graph.bytes(value)


def held(node: Node) -> list[Value]:
    """The operands of a node, and for a wait the tensor that its collective still reads."""
    start = node.inputs[0].node if node.op == "wait" else None
    if start is None:
        return node.inputs
    return [] if table.COLLECTIVES[start.attrs["kind"]].is_in_place else start.inputs[:1]


def tied_operands(node: Node) -> dict[int, int]:
    """For the results of a fusion that are scatters, the operands that they write into."""
    if node.body is None:
        return {}
    inner = ((i, value.node) for i, value in enumerate(node.body.outputs) if value.op == "scatter")
    return {i: node.body.inputs.index(scatter.inputs[0]) for i, scatter in inner if scatter}
