"""Predicts the most memory that a step adds to its weights and inputs."""

from collections import Counter

from ...dialects import table
from ...dialects.graph import Graph, Node, Tagged, Value


def of_step(*functions: Graph) -> int:
    return max(map(max, timeline(*functions)), default=0)


def timeline(*functions: Graph) -> list[list[int]]:
    """The bytes that are live on entry to each function, and at each of its nodes.

    It takes a function whose memory is planned, or such a forward and its backward, and the
    branches that they call. The caller is taken to hold the forward's results to the end, and to
    own the tangents.
    """
    branches = {g.name: _Heap({}).run(g) for g in functions if "branch" in g.attrs}
    heap, curves, passed = _Heap(branches), [], list[Value]()
    for graph in functions:
        if graph.name in branches:
            curves.append(branches[graph.name])
            continue
        for value, same in zip((x for x in graph.inputs if x.is_tensor), passed, strict=False):
            heap.share(value, same)
        for value in passed:
            heap.release(value)
        curves.append(heap.run(graph))
        passed = [value for value in graph.saved if value.is_tensor]
        for value in graph.outputs:
            heap.share(value, value)
        for value in dict.fromkeys(graph.outputs):
            heap.release(value)
    return curves


class _Heap:
    """Counts references to each allocation, which goes by the value that made it."""

    def __init__(self, branches: dict[str, list[int]]) -> None:
        self.branches = branches  # their curves
        self.owners: dict[Value, Value] = {}
        self.sizes: dict[Value, int] = {}
        self.references = Counter[Value]()
        self.live = 0

    def share(self, value: Value, same: Value) -> None:
        if owner := self.owners.get(same):
            self.owners[value] = owner
            self.references[owner] += 1

    def release(self, value: Value) -> None:
        if owner := self.owners.get(value):
            self.references[owner] -= 1
            self.live -= 0 if self.references[owner] else self.sizes[owner]

    def run(self, graph: Graph) -> list[int]:
        curve = [self.live]
        for node in graph.nodes:
            before = self.live
            for value in node.inputs if node.op == "free" else ():
                self.release(value)
            if holders := node.holders:
                for value, holder in zip(node.outputs, holders, strict=True):
                    self.share(value, holder)
            elif node.op != "global":
                for value in node.outputs:
                    self.owners[value], self.references[value] = value, 1
                    self.sizes[value] = graph.estimate(value.span) * value.dtype.bytes
                    self.live += self.sizes[value]
            tags = (x for x in node.attrs.get("args", ()) if isinstance(x, Tagged))
            called = (self.branches.get(x.value, []) for x in tags if x.tag == "function")
            during = max((before + held for own in called for held in own), default=0)
            curve.append(max(self.live + _scratch(graph, node), during))
        return curve


def _scratch(graph: Graph, node: Node) -> int:
    """A convolution's library rearranges the weight, and builds its gradient in that form."""
    if node.attrs.get("target") not in table.CONVOLUTIONS:
        return 0
    weight = max((x for x in node.inputs if x.rank > 2), key=node.inputs.index)
    return graph.bytes(weight)
