"""Which half of a joint graph each operation may run in."""

from dataclasses import dataclass

from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value
from ..analysis import effects


@dataclass
class Phases:
    graph: Graph
    forward: set[Node]  # what the forward's results and effects need
    backward: set[Node]  # what can only run in the backward
    wanted: set[Node]  # what the gradients and the backward's effects need
    overwritten: set[Value]  # arguments that the forward overwrites, or its caller after it

    @property
    def primals(self) -> list[Value]:
        return self.graph.inputs[: self.graph.attrs["forward_inputs"]]

    def listed_arguments(self, key: str) -> list[Value]:
        return [self.graph.inputs[i] for i in self.graph.attrs.get(key, ())]

    @property
    def tangents(self) -> list[Value]:
        return self.graph.inputs[self.graph.attrs["forward_inputs"] :]

    @property
    def results(self) -> list[Value]:
        return self.graph.outputs[: self.graph.attrs["forward_outputs"]]

    @property
    def gradients(self) -> list[Value]:
        return self.graph.outputs[self.graph.attrs["forward_outputs"] :]


def find_phases(graph: Graph) -> Phases:
    phases = Phases(graph, set(), set(), set(), set())
    late, hidden = set(phases.tangents), graph.size_sources()
    for node in graph.nodes:
        is_late = node.attrs.get("phase") == "backward" and node.has_effects
        is_late |= node.attrs.get("may_fail") == "backward"
        if is_late or late.intersection((*node.inputs, *hidden.get(node, ()))):
            phases.backward.add(node)
            late.update(node.outputs)
    if late.intersection(phases.results):
        raise Diagnostic("a result of the forward depends on a tangent", graph.loc)
    kept = [node for node in graph.nodes if node.has_effects or node.may_fail]
    phases.forward = graph.needed(phases.results, (n for n in kept if n not in phases.backward))
    phases.wanted = graph.needed(phases.gradients, (n for n in kept if n in phases.backward))
    phases.overwritten = set(filter(None, map(effects.overwritten, phases.forward)))
    phases.overwritten.update(phases.listed_arguments("forward_overwrites"))
    return phases
