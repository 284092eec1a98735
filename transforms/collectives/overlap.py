from dataclasses import dataclass, replace

from torch_mlir import ir

from ...dialects import ops, serialize
from ...dialects.builder import rewrite
from ...dialects.graph import Graph, Node
from .. import writes
from ..analysis import ordering, peak
from ..analysis.liveness import LiveSet
from ..base import Pass
from ..plan_memory import PlanMemory

ATTEMPTS = 6  # at fitting a budget, each with a third of the window of the one before


@dataclass(frozen=True)
class OverlapCollectives(Pass):
    """Move starts early and waits late, so that communication runs beside computation.

    It needs fused IR whose memory is not planned yet, and keeps the order of the starts.

        start a, wait a, use a, start b, wait b, use b
    becomes
        start a, start b, wait a, use a, wait b, use b

    What the next start needs runs first, then any other work that can, and a wait only when there
    is none. Work that runs ahead of its turn may take some extra memory, the *window*: twice the
    largest transfer, or 16 MiB. That shrinks until the training step fits the `melt.peak_limit`
    that `partition` left.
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
    if any(graph.all(ops.Free) for graph in step):
        return step  # its memory is planned for this order
    transfer = max(
        g.bytes(w.output) + g.bytes(w.start.input) for g in step for w in g.all(ops.Wait)
    )
    window = max(step[0].target.machine.overlap_window_bytes, 2 * transfer)
    limit = step[0].peak_limit
    for _ in range(ATTEMPTS):
        moved = [replace(graph, nodes=_schedule(graph, window)) for graph in step]
        planned = (PlanMemory().transform(rewrite(graph, lambda *_: None)) for graph in moved)
        if limit is None or peak.of_step(*planned) <= limit:
            return moved
        window //= 3
    return step


def _schedule(graph: Graph, window: int) -> list[Node]:
    """A list scheduler. The node that is *due* is the first that is left of the given order."""
    dag = ordering.Dag[Node]()
    for node, earlier in ordering.dependences(graph).items():
        dag.add(node, earlier)
    starts = sum(dag.bits[node] for node in graph.all(ops.Start))
    waits = sum(dag.bits[node] for node in graph.all(ops.Wait))
    ready = sum(dag.bits[node] for node in graph.nodes if not dag.ancestors[node])
    left = sum(dag.bits.values())
    live, in_turn = LiveSet(graph), LiveSet(graph)
    allowed = {node: in_turn.run(node) + window for node in graph.nodes}
    order = []
    while left:
        due, urgent = dag.first(left), 0
        if starts & left:
            start = dag.first(starts & left)
            urgent = (dag.ancestors[start] | dag.bits[start]) & left
        wishes = (dag.first(mask) for mask in (urgent, ready & ~waits) if mask and not mask & waits)
        node = next((n for n in wishes if n is due or live.during(n) <= allowed[due]), due)
        order.append(node)
        live.run(node)
        ready, left = ready & ~dag.bits[node], left & ~dag.bits[node]
        for other in dag.after[node]:
            if not dag.ancestors[other] & left:
                ready |= dag.bits[other]
    return writes.sink(replace(graph, nodes=order)).nodes
