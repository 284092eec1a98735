"""The `overlap-collectives` pass."""

from collections import Counter
from dataclasses import dataclass, replace

from torch_mlir import ir

from ...dialects import ops, serialize
from ...dialects.builder import rewrite
from ...dialects.graph import Graph, Node, Value
from .. import writes
from ..analysis import ordering, peak
from ..analysis.layout import under_aliases
from ..analysis.liveness import held
from ..base import Pass
from ..plan_memory import PlanMemory

LEAST_WINDOW = 1 << 24
ATTEMPTS = 6  # at fitting a budget, each with a third of the window of the one before


@dataclass(frozen=True)
class OverlapCollectives(Pass):
    """Move starts early and waits late, so that communication runs beside computation.

    It needs fused IR, and keeps the order of the starts. What the next start needs runs first,
    then any other work that can, and a wait only when there is none. Work runs ahead of its turn
    only within a window of extra memory: twice the largest transfer, or 16 MiB. The window shrinks
    until the step fits the `melt.peak_limit` that `partition` left.

        start a, wait a, use a, start b, wait b, use b
    becomes
        start a, start b, wait a, use a, wait b, use b
    """

    name = "overlap-collectives"
    enabled: bool = True

    def run(self, module: ir.Operation) -> None:
        steps: dict[str, list[ir.OpView]] = {}
        for function in serialize.functions(module):
            name = function.attributes["sym_name"].value
            stem = name.removesuffix("forward").removesuffix("backward")
            steps.setdefault(stem, []).append(function)
        for functions in steps.values():
            if self.enabled and any(serialize.holds(f, ops.Start) for f in functions):
                graphs = _within_limit([serialize.read(function) for function in functions])
                for function, graph in zip(functions, graphs, strict=True):
                    serialize.replace(function, graph)


def _within_limit(step: list[Graph]) -> list[Graph]:
    """`step` is one function, or a forward and its backward."""
    if any(node.op == "free" for graph in step for node in graph.nodes):
        return step  # its memory is planned for this order
    transfers = (
        graph.bytes(wait.output) + graph.bytes(start.inputs[0])
        for graph in step
        for start, wait in ops.waits(graph).items()
    )
    window, limit = max(LEAST_WINDOW, 2 * max(transfers)), step[0].attrs.get("peak_limit")
    for _ in range(ATTEMPTS):
        moved = [replace(graph, nodes=_schedule(graph, window)) for graph in step]
        planned = (PlanMemory().transform(rewrite(graph, lambda *_: None)) for graph in moved)
        if limit is None or peak.of_step(*planned) <= limit:
            return moved
        window //= 3
    return step


class _Memory:
    """Roughly the bytes that are live while nodes run, in any order."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.live = graph, 0
        self.made = {node: node.outputs * (node.op != "alias") for node in graph.nodes}
        self.read = {node: set(map(under_aliases, held(node))) for node in graph.nodes}
        for start, wait in ops.waits(graph).items():
            self.made[start], self.made[wait] = wait.outputs, []
        self.readers = Counter[Value](map(under_aliases, graph.outputs))
        self.readers.update(value for values in self.read.values() for value in values)

    def during(self, node: Node) -> int:
        return self.live + sum(map(self.graph.bytes, self.made[node]))

    def run(self, node: Node) -> int:
        """Returns what was live while it ran."""
        self.live = during = self.during(node)
        self.readers.subtract(self.read[node])
        self.live -= sum(self.graph.bytes(x) for x in self.read[node] if not self.readers[x])
        return during


def _schedule(graph: Graph, window: int) -> list[Node]:
    """Sets of nodes are bit masks, so the lowest bit of one is its node that is due first."""
    nodes = graph.nodes
    bit = {node: 1 << i for i, node in enumerate(nodes)}
    later = ordering.dependences(graph)
    ancestors = dict.fromkeys(nodes, 0)
    for node in nodes:
        for other in later[node]:
            ancestors[other] |= ancestors[node] | bit[node]

    def first(mask: int) -> Node:
        return nodes[(mask & -mask).bit_length() - 1]

    starts, waits = (sum(bit[n] for n in nodes if n.op == op) for op in ("start", "wait"))
    ready, left = sum(bit[node] for node in nodes if not ancestors[node]), sum(bit.values())
    memory, in_turn = _Memory(graph), _Memory(graph)
    allowed = {node: in_turn.run(node) + window for node in nodes}
    order = []
    while left:
        due, urgent = first(left), 0
        if starts & left:
            start = first(starts & left)
            urgent = (ancestors[start] | bit[start]) & left
        wishes = (first(mask) for mask in (urgent, ready & ~waits) if mask and not mask & waits)
        node = next((n for n in wishes if n is due or memory.during(n) <= allowed[due]), due)
        order.append(node)
        memory.run(node)
        ready, left = ready & ~bit[node], left & ~bit[node]
        for other in later[node]:
            ready |= 0 if ancestors[other] & left else bit[other]
    return writes.sink(replace(graph, nodes=order)).nodes
