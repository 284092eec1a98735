"""Chooses what the backward recomputes, by a minimum cut.

Each operation and each value is a vertex; on the sink's side, the operation runs in the backward
and the value is available there.

    source -> operation    the cost of running it again
    operation -> result    the cost of saving that result
    value -> reader        infinite: what runs in the backward has its operands there
"""

import functools
from dataclasses import dataclass

from ...dialects.graph import Node, Value
from .cut_costs import CutCosts, is_heavy
from .maxflow import INFINITE, SINK, SOURCE, Network

TIME_ALLOWANCE = 0.02  # the share of a training step that we give up to save less
MEMORY_WEIGHTS = (32.0, 4.0, 1.5, 0.5)  # tried in turn: what holding a byte costs, as time
TIE_BREAK = 1 / 64  # a weight that only decides between equally fast cuts
CHECKPOINT_WEIGHT = 1e6  # of a byte that a checkpoint asks not to save


@dataclass(eq=False)
class Cut:
    backward: set[Node]
    saved: list[Value]
    time: float
    memory: int


class Problem:
    def __init__(self, costs: CutCosts) -> None:
        phases = costs.phases
        self.costs, self.phases = costs, phases
        free = phases.wanted - phases.backward
        self.nodes = [node for node in phases.graph.nodes if node in free]
        self.values = [*phases.primals, *(value for node in self.nodes for value in node.outputs)]
        self.saving = {value: costs.saving(value) for value in self.values}
        self.recomputing = {node: costs.recomputing(node) for node in self.nodes}
        # Saving what only the backward derives from a checkpointed value would defeat it too.
        self.checkpointed: set[Node] = set()
        for node in self.nodes:
            is_derived = node not in phases.forward and any(
                value.node in self.checkpointed for value in node.inputs
            )
            if is_derived or node.recompute == "must":
                self.checkpointed.add(node)
        self.late = phases.backward & phases.wanted
        self.required = {*phases.gradients, *(x for node in self.late for x in node.inputs)}

    @functools.cached_property
    def fastest(self) -> Cut:
        return self.solve(TIE_BREAK)

    def best(self) -> Cut:
        """The cut that saves least among those within the allowance of the fastest."""
        fastest = self.fastest
        if not fastest.memory:
            return fastest
        limit = fastest.time + TIME_ALLOWANCE * self.costs.step_time()
        for memory_weight in MEMORY_WEIGHTS:
            if (cut := self.solve(memory_weight)).time <= limit:
                return cut
        return fastest

    def solve(self, memory_weight: float) -> Cut:
        network = Network()
        for node, time in self.recomputing.items():
            # Only a checkpoint or a budget repeats such work: the cut cannot see what that holds.
            is_call = is_heavy(node) and node in self.phases.forward
            is_fixed = time is None or (is_call and node.recompute != "must")
            network.connect(SOURCE, node, INFINITE if is_fixed else round(time or 0))
            for value in node.inputs:
                network.connect(value, node, INFINITE)
        for value, cost in self.saving.items():
            maker, capacity = value.node, INFINITE
            # What only the backward calls stays there.
            if cost and not (maker and is_heavy(maker) and maker not in self.phases.forward):
                holding = CHECKPOINT_WEIGHT if maker in self.checkpointed else memory_weight
                capacity = 1 + round(cost.time + holding * cost.memory)
            network.connect(maker or SOURCE, value, capacity)
            if value in self.required:
                network.connect(value, SINK, INFINITE)
        return self.cut(self.recomputing.keys() & network.sink_side())

    def cut(self, repeated: set[Node]) -> Cut:
        needed = self.required | {value for node in repeated for value in node.inputs}
        saved = [x for x in self.values if x in needed and x.node not in repeated]
        costs = [cost for value in saved if (cost := self.saving[value])]
        time = sum(cost.time for cost in costs) + sum(self.recomputing[n] or 0 for n in repeated)
        return Cut(repeated | self.late, saved, time, sum(cost.memory for cost in costs))
