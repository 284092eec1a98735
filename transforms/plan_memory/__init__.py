from dataclasses import dataclass

from ...dialects import ops
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node
from ..analysis import liveness
from ..base import GraphPass
from . import reordering
from .buffers import BufferAssignment


@dataclass(frozen=True)
class PlanMemory(GraphPass):
    """Say where each kernel writes its results, and free each tensor after its last use.

    It needs fused IR, and first moves up the kernels that free more than they allocate.

        %y = "melt.fusion"(%x)
    becomes
        %d = "melt.empty"()
        %y = "melt.fusion"(%x, %d)
        "melt.free"(%x, %d)

    The *destination* of a result is the first of these that is possible: the argument that it is
    stored to, an operand that dies there, a dead buffer of its size if holding that does not raise
    the peak, or new memory. A `melt.store` that cannot be done in place becomes a copy. The pieces
    of a bucket go straight into it, and a collective overwrites an operand that is dead.
    """

    name = "plan-memory"
    sets_peak = True

    def transform(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            if node.role not in ("memory", "host") or isinstance(node, ops.Place):
                message = f"'melt.{node.op}' is outside a fusion: run 'fuse' first"
                raise Diagnostic(message, node.loc)
        planned = (node.destinations for node in graph.nodes if not isinstance(node, ops.Call))
        if graph.all(ops.Free) or any(planned):  # a call may have had an `out=` from the start
            return graph
        reordering.release_early(graph)
        reordering.write_in_place(graph)
        BufferAssignment(graph).run()
        _insert_frees(graph)
        return graph


def _insert_frees(graph: Graph) -> None:
    last = liveness.last_uses(graph.nodes, graph.outputs)
    unused = [x for x in graph.inputs if x.is_tensor and x not in last]
    nodes: list[Node] = [ops.Free(unused, [], graph.loc)] if unused else []
    for step, node in enumerate(graph.nodes):
        nodes.append(node)
        ending = (x for x in dict.fromkeys(node.inputs + node.outputs) if last.get(x, step) == step)
        if dead := [x for x in ending if x.is_tensor or x.made_by(ops.Start)]:
            nodes.append(ops.Free(dead, [], node.loc))
    graph.nodes = nodes
