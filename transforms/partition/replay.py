"""The arguments that a caller needs to run the forward again, and get the same gradients."""

from collections.abc import Collection

from ...dialects.graph import Value
from ..analysis import effects
from .phases import Phases

LARGEST_COPY = 1 << 14  # bytes, which a kernel copies as quickly as torch sets up copy-on-write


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

    That is cheaper for a weight, and for a table that is larger than anything computed from it.
    """
    graph, weights = phases.graph, set(phases.listed_arguments("forward_weights"))
    computed = (
        node for node in graph.nodes if node.role in ("compute", "root") or node.op == "call"
    )
    largest = max((graph.bytes(x) for node in computed for x in node.outputs), default=0)

    def is_kept(x: Value) -> bool:
        if x in weights and x not in phases.overwritten:
            return x in exposed and graph.bytes(x) <= LARGEST_COPY
        return graph.bytes(x) <= max(largest, LARGEST_COPY)

    return [x for x in needed_arguments(phases) if x.is_tensor and is_kept(x)]
