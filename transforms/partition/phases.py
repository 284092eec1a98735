"""The *phase* that each operation of a joint graph may run in: the forward or the backward."""

from dataclasses import dataclass

from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value
from ..analysis import effects, ordering


@dataclass
class Phases:
    graph: Graph
    primals: list[Value]  # the forward's arguments
    tangents: list[Value]
    results: list[Value]
    gradients: list[Value]
    forward: set[Node]  # what the forward's results and effects need
    backward: set[Node]  # what can only run in the backward
    wanted: set[Node]  # what the gradients and the backward's effects need
    overwritten: set[Value]  # arguments that the forward overwrites, or its caller after it


def find_phases(graph: Graph) -> Phases:
    primals, tangents = graph.inputs[: graph.forward_inputs], graph.inputs[graph.forward_inputs :]
    results = graph.outputs[: graph.forward_outputs]
    gradients = graph.outputs[graph.forward_outputs :]
    late = set(tangents)

    def is_late(node: Node) -> bool:
        is_marked = (node.phase == "backward" and node.has_effects) or node.may_fail_in_backward
        return is_marked or not late.isdisjoint(node.inputs)

    consumers = ordering.reverse(ordering.producers(graph))
    backward = ordering.reachable(filter(is_late, graph.nodes), consumers.__getitem__)
    if any(value in late or value.node in backward for value in results):
        raise Diagnostic("a result of the forward depends on a tangent", graph.loc)
    pinned = set(filter(effects.must_run, graph.nodes))
    forward = graph.needed(results, pinned - backward)
    wanted = graph.needed(gradients, pinned & backward)
    overwritten = set(filter(None, map(effects.overwritten, forward)))
    overwritten.update(graph.inputs[i] for i in graph.forward_overwrites)
    return Phases(
        graph, primals, tangents, results, gradients, forward, backward, wanted, overwritten
    )
