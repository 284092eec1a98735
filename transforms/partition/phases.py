"""The *phase* that each operation of a joint graph may run in: the forward or the backward."""

from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node
from ..analysis import effects, ordering


class Phases:
    def __init__(self, graph: Graph) -> None:
        self.graph, inputs, outputs = graph, graph.forward_inputs, graph.forward_outputs
        self.primals, self.tangents = graph.inputs[:inputs], graph.inputs[inputs:]
        self.results, self.gradients = graph.outputs[:outputs], graph.outputs[outputs:]
        late, pinned = set(self.tangents), set(filter(effects.must_run, graph.nodes))

        def is_late(node: Node) -> bool:
            is_marked = (node.phase == "backward" and node.has_effects) or node.may_fail_in_backward
            return is_marked or not late.isdisjoint(node.inputs)

        consumers = ordering.reverse(ordering.producers(graph))
        # What can only run in the backward.
        self.backward = ordering.reachable(filter(is_late, graph.nodes), consumers.__getitem__)
        if any(value in late or value.node in self.backward for value in self.results):
            raise Diagnostic("a result of the forward depends on a tangent", graph.loc)
        # What the forward's results and effects need, and what the backward's do.
        self.forward = graph.needed(self.results, pinned - self.backward)
        self.wanted = graph.needed(self.gradients, pinned & self.backward)
        # The arguments that the forward overwrites, or its caller after it.
        self.overwritten = set(filter(None, map(effects.overwritten, self.forward)))
        self.overwritten.update(graph.inputs[i] for i in graph.forward_overwrites)
