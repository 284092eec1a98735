"""The arguments that a caller needs to run the forward again, and get the same gradients."""

from collections.abc import Collection

from ...dialects.graph import Graph, Value
from ..analysis import effects
from .phases import Phases

QUICK_COPY = 1 << 14  # bytes, which a kernel copies as quickly as torch sets up copy-on-write


def needed_arguments(phases: Phases) -> list[Value]:
    """With other values in the rest, nothing would fail, or draw more or fewer numbers."""
    if "forward_replays" not in phases.graph.attrs:
        return []
    visible = (node for node in phases.forward if node.has_effects or node.may_fail)
    pinned = (node for node in visible if effects.written_place(node) is None)
    nodes = phases.graph.needed((), {*phases.wanted, *pinned})
    read = {*phases.gradients, *(value for node in nodes for value in node.inputs)}
    return [value for value in phases.primals if value in read]


def kept_arguments(phases: Phases, exposed: Collection[Value]) -> list[Value]:
    """Those to save. The caller holds on to the other needed ones, and sees if they change.

    That is enough for a weight that eager saves as well. It has to do for a large table, since a
    copy would cost more than the graph.
    """
    needed = needed_arguments(phases)
    if not needed:
        return []
    graph, weights = phases.graph, set(phases.listed_arguments("forward_weights"))
    computed = (n for n in phases.forward if n.role in ("compute", "root") or n.op == "call")
    largest = max((graph.bytes(x) for node in computed for x in node.outputs), default=0)
    limit = max(largest, largest_copy(graph))

    def is_kept(x: Value) -> bool:
        is_safe = x in weights and x not in exposed and x not in phases.overwritten
        return x.is_tensor and not is_safe and graph.bytes(x) <= limit

    return list(filter(is_kept, needed))


def largest_copy(graph: Graph) -> int:
    """How many bytes a kernel may copy as a snapshot, without showing in the time of a step."""
    written = (x for node in graph.nodes if node.op == "call" for x in node.outputs)
    return max(QUICK_COPY, sum(map(graph.bytes, written)) // 128)
