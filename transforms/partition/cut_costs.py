"""What a cut may save and what it may recompute, and the cost of each."""

from dataclasses import dataclass, replace

from ...dialects import dtypes, ops, table
from ...dialects.graph import Node, Value
from ..analysis.aliases import memory_of
from ..analysis.costs import CostModel
from ..fusion import destinations, groups
from . import replay_inputs
from .phases import Phases


@dataclass(frozen=True)
class Cost:
    time: float
    memory: int = 0


class CutCosts:
    """Saving is cheaper for what the forward's kernels store anyway, so this asks the fuser."""

    def __init__(self, phases: Phases) -> None:
        self.phases, self.graph, self.model = phases, phases.graph, CostModel(phases.graph)
        self.stored = _stored_by_forward(phases)
        self.returned = set(map(memory_of, phases.results))
        self.exposed = _exposed(phases)
        self.largest_copy = self.model.largest_unnoticed_copy()
        self.replay_needs = needs = replay_inputs.needed_arguments(phases)
        self.kept = replay_inputs.kept_arguments(phases, needs, self.exposed, self.largest_copy)
        marked = (node for node in self.graph.nodes if node.recompute == "never")
        self.protected = {memory_of(value) for node in marked for value in node.outputs}
        self.called = self._needed_in_memory()

    def _needed_in_memory(self) -> set[Value]:
        """By the backward. Its products compute what the forward's did not store either."""
        found = set()
        for node in filter(takes_memory, self.phases.wanted - self.phases.forward):
            operands = set(map(memory_of, node.inputs))
            found |= operands & self.stored if node.role == "root" else operands
        return found

    def is_packed(self, value: Value) -> bool:
        """Whether saving it means saving a copy with one bit for each element."""
        if value.dtype is not dtypes.BOOL or value.node is None or value in self.returned:
            return False
        return (
            value.is_generated
            and self.graph.bytes(value) >= self.model.machine.smallest_packed_mask
        )

    def saving(self, value: Value) -> Cost | None:
        """None for what only names other memory: views of one tensor count once."""
        if _is_free(value):
            return None
        size = self.graph.bytes(value)
        if value in self.kept:
            return Cost(size)
        if value.node is None and value not in self.phases.overwritten:
            return Cost(size, size if value in self.exposed else 0)
        if self.is_packed(value):
            return Cost(self.model.packed_round_trip(value), size // 8)
        is_stored = value in self.stored and value.node is not None
        return Cost(size if is_stored else self.model.round_trip(value), size)

    def obstacle(self, node: Node) -> str | None:
        """Why the backward cannot redo a forward operation and get the very same bits."""
        if isinstance(node, ops.Collective):
            return "only a checkpoint repeats a collective"
        if node.has_effects:
            return "it is drawn at random, or its call has effects"
        if node not in self.phases.forward or all(map(_is_free, node.outputs)):
            return None
        if self.protected.intersection(node.outputs):
            return "a checkpoint keeps it"
        if isinstance(node, ops.Call):
            is_known = node.is_library or node.target == table.FOR_BLOCKS
            return None if is_known else "we do not know its operator"
        return None if node.is_recomputable else "it is never recomputed"

    def recomputing(self, node: Node) -> float | None:
        """None for what must not run twice."""
        if self.obstacle(node):
            return None
        if not node.outputs or memory_of(node.output) is not node.output:
            return 0
        time = self.model.time(node) if node in self.phases.forward else 0
        if self.must_be_fixed(node):  # which costs its kernels speed, and may part them
            time += self.model.round_trip(node.inputs[0])
        for value in node.outputs:
            if value in self.called and not is_heavy(node):
                time += self.model.round_trip(value)
        return time

    def must_be_fixed(self, node: Node) -> bool:
        """Whether it needs a fixed order of additions, if it is to be repeated."""
        return isinstance(node, ops.Reduce) and node.rounds and node in self.phases.forward

    def step_time(self) -> float:
        """Roughly the training step: its heavy work, and the forward's kernels three times."""
        heavy = sum(map(self.model.time, filter(is_heavy, self.graph.nodes)))
        return heavy + 3 * sum(map(self.graph.bytes, self.stored))


def is_heavy(node: Node) -> bool:
    """Whether it is a call or a product, which no other kernel can compute in passing."""
    return isinstance(node, ops.Call | ops.Bilinear | ops.Attention)


def takes_memory(node: Node) -> bool:
    """Whether its operands and results are in memory, or others like them if it is fused."""
    return is_heavy(node) or isinstance(node, ops.Collective)


def _exposed(phases: Phases) -> set[Value]:
    """The memory that the caller has, and may change before the backward since eager allows it."""
    graph = phases.graph
    given = [phases.results[i] for i in graph.forward_exposed_results]
    calls = (call for call in graph.all(ops.Call) if call in phases.forward)
    given += (call.inputs[0] for call in calls if call.target == table.ASSIGN_DATA)
    computed = (value for value in map(memory_of, given) if value.node)
    return {*(graph.inputs[i] for i in graph.forward_exposed_arguments), *computed}


def _is_free(value: Value) -> bool:
    is_given = isinstance(value.node, ops.Size | ops.Global | ops.Constant)
    return is_given or memory_of(value) is not value


def _stored_by_forward(phases: Phases) -> set[Value]:
    nodes = [node for node in phases.graph.nodes if node in phases.forward]
    forward = replace(phases.graph, inputs=phases.primals, nodes=nodes, outputs=phases.results)
    counterparts: dict[Value, Value] = {}
    resolved = destinations.resolve(forward, counterparts)
    stored = groups.stored_values(resolved, groups.form_groups(resolved))
    return {old for old, new in counterparts.items() if new in stored and memory_of(old) is old}
