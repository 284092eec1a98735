"""What saving a value and recomputing an operation cost, in the time that reading a byte takes."""

from dataclasses import dataclass, replace

from ...dialects import dtypes, table
from ...dialects.graph import Graph, Node, Value
from ...dialects.target import Target
from ..analysis import layout
from ..fusion import destinations, groups
from . import replay_inputs
from .phases import Phases


@dataclass(frozen=True)
class Rates:
    write: float  # of one byte
    instruction: float  # on one element
    flop: float  # inside a library call


_CPU = Rates(write=1.5, instruction=0.1, flop=0.12)
_GPU = Rates(write=1.0, instruction=0.06, flop=0.01)
SMALLEST_PACKED = 4096  # elements of a mask


@dataclass(frozen=True)
class Price:
    time: float
    memory: int = 0


class Prices:
    """Saving is cheaper for what the forward's kernels store anyway, so this asks the fuser."""

    def __init__(self, phases: Phases) -> None:
        self.phases, self.graph = phases, phases.graph
        self.rates = _GPU if Target.of(self.graph.attrs).is_gpu else _CPU
        self.stored = _stored_by_forward(phases)
        self.returned = set(map(memory_of, phases.results))
        self.exposed = _exposed(phases)
        self.kept = set(replay_inputs.kept_arguments(phases, self.exposed))
        marked = (node for node in self.graph.nodes if node.attrs.get("recompute") == "never")
        self.protected = {memory_of(value) for node in marked for value in node.outputs}
        self.called = {
            memory_of(value)
            for node in phases.wanted
            if node.op in ("call", "collective") and node not in phases.forward
            for value in node.inputs
        }

    def is_packed(self, value: Value) -> bool:
        """Whether saving it means saving a copy with one bit for each element."""
        is_mask = value.dtype is dtypes.BOOL and self.graph.bytes(value) >= SMALLEST_PACKED
        return is_mask and value.node is not None and value not in self.returned

    def saving(self, value: Value) -> Price | None:
        """None for what only names other memory: views of one tensor count once."""
        if _is_free(value):
            return None
        size = self.graph.bytes(value)
        if value.node is None and value in self.kept:
            return Price(size)
        if value.node is None and value not in self.phases.overwritten:
            return Price(size, size if value in self.exposed else 0)
        if self.is_packed(value):
            return Price(size * ((1 + self.rates.write) / 8 + self.rates.instruction), size // 8)
        is_stored = value in self.stored and value.node is not None
        return Price(size * (1 if is_stored else 1 + self.rates.write), size)

    def obstacle(self, node: Node) -> str | None:
        """Why the backward cannot redo a forward operation and get the very same bits."""
        if node.op == "collective":
            return "only a checkpoint repeats a collective"
        if node.has_effects:
            return "it is drawn at random, or its call has effects"
        if node not in self.phases.forward or all(map(_is_free, node.outputs)):
            return None
        if self.protected.intersection(node.outputs):
            return "a checkpoint keeps it"
        if node.op == "call":
            return None if table.is_library(node.attrs["target"]) else "we do not know its operator"
        is_ordered = node.attrs.get("kind") not in ("max", "min") and node.output.dtype.is_float
        if is_ordered and (node.op == "reduce" or node.attrs.get("combine") == "add"):
            return "another kernel would add in another order"
        return None if node.is_recomputable else "it is never recomputed"

    def recomputing(self, node: Node) -> float | None:
        """None for what must not run twice."""
        if self.obstacle(node):
            return None
        if not node.outputs or memory_of(node.output) is not node.output:
            return 0
        time = self._work(node) if node in self.phases.forward else 0
        for value in node.outputs:
            if value in self.called and node.op != "call":
                time += self.graph.bytes(value) * (1 + self.rates.write)
        return time

    def _work(self, node: Node) -> float:
        if node.op == "call":
            traffic = sum(map(self.graph.bytes, (*node.inputs, *node.outputs)))
            return traffic + _flops(self.graph, node) * self.rates.flop
        if node.op == "reduce":  # another sweep over its operand
            return self.graph.bytes(node.inputs[0]) / 2
        numel = self.graph.estimate(node.output.numel)
        indexed = self.graph.bytes(node.output) / 4 if node.op == "gather" else 0
        return numel * node.cost * self.rates.instruction + indexed

    def step_time(self) -> float:
        """Roughly the whole step: its calls, and the forward's kernels three times over."""
        calls = sum(self._work(node) for node in self.graph.nodes if node.op == "call")
        return calls + 3 * sum(self.graph.bytes(value) for value in self.stored)


def _exposed(phases: Phases) -> set[Value]:
    """The memory that the caller has, and may change before the backward since eager allows it."""
    given = [phases.results[i] for i in phases.graph.attrs.get("forward_exposed_results", ())]
    assigned = (node for node in phases.forward if node.attrs.get("target") == table.ASSIGN_DATA)
    given += (node.inputs[0] for node in assigned)
    computed = (value for value in map(memory_of, given) if value.node)
    return {*phases.listed_arguments("forward_exposed_arguments"), *computed}


def _is_free(value: Value) -> bool:
    return memory_of(value) is not value or value.op in ("size", "global", "constant")


def memory_of(value: Value) -> Value:
    """The value whose memory `value` would use."""
    while value.node:
        node = value.node
        if node.op == "place":
            base, where = layout.under_views(node.inputs[0])
            if not (where and where.matches(value)):
                break
            value = base
        elif node.role == "view" or node.op == "alias":
            value = node.inputs[0]
        else:
            break
    return value


def _flops(graph: Graph, node: Node) -> int:
    target, tensors = node.attrs["target"], [x for x in node.inputs if x.rank >= 2]
    if not table.is_library(target) or len(tensors) < 2:
        return 0
    if target in table.MATRIX_PRODUCTS:
        return 2 * graph.estimate(tensors[-2].numel * tensors[-1].shape[-1])
    is_backward = "backward" in target
    if target in table.CONVOLUTIONS:
        image, weight = tensors[0] if is_backward else node.output, tensors[-1]
        each = graph.estimate(weight.numel) // max(graph.estimate(weight.shape[0]), 1)
        return (4 if is_backward else 2) * graph.estimate(image.numel) * each
    query, key = tensors[is_backward], tensors[min(is_backward + 1, len(tensors) - 1)]
    return (10 if is_backward else 4) * graph.estimate(query.numel * key.shape[-2])


def _stored_by_forward(phases: Phases) -> set[Value]:
    nodes = [node for node in phases.graph.nodes if node in phases.forward]
    forward = replace(phases.graph, inputs=phases.primals, nodes=nodes, outputs=phases.results)
    counterparts: dict[Value, Value] = {}
    resolved = destinations.resolve(forward, counterparts)
    stored = groups.stored_values(resolved, groups.form_groups(resolved))
    return {old for old, new in counterparts.items() if new in stored and memory_of(old) is old}
