"""The arguments that a caller needs to run the forward again, and get the same gradients."""

from collections import defaultdict
from collections.abc import Collection

from ...dialects import table
from ...dialects.graph import Graph, Value
from ..analysis import effects, layout
from .phases import Phases

QUICK_COPY = 1 << 14  # bytes, which a kernel copies as quickly as torch sets up copy-on-write
_LEAST_SHARE = 8  # no operation reads one part in so many of a table


def needed_arguments(phases: Phases) -> list[Value]:
    """With other values in the rest, nothing would fail, or draw more or fewer numbers."""
    if "forward_replays" not in phases.graph.attrs:
        return []
    visible = (node for node in phases.forward if node.has_effects or node.may_fail)
    pinned = (node for node in visible if effects.written_place(node) is None)
    nodes = phases.graph.needed((), {*phases.wanted, *pinned})
    operands = (value for node in nodes for value in effects.operands_read(node))
    retyped = (node.inputs[0] for node in nodes if node.attrs.get("target") == table.RETYPE)
    read = set(map(layout.under_aliases, (*phases.gradients, *operands, *retyped)))
    return [value for value in phases.primals if value in read]


def kept_arguments(phases: Phases, exposed: Collection[Value]) -> list[Value]:
    """Those to save. The caller holds on to the other needed ones, and sees if they change.

    That is enough for a weight that eager saves as well. It has to do for an embedding, and for a
    large table of which the graph reads little, since a copy would cost more than the graph.
    """
    needed = needed_arguments(phases)
    if not needed:
        return []
    graph, weights = phases.graph, set(phases.listed_arguments("forward_weights"))
    limit, most_read = largest_copy(graph), defaultdict[Value, int](int)
    for node in phases.forward:
        if node.role in ("compute", "root") or node.op == "call":
            for i, x in enumerate(node.inputs):
                base, is_lookup = _argument_under(x), node.op == "gather" and i == 0
                if not (is_lookup and base in weights):
                    part = node.output if is_lookup else x
                    most_read[base] = max(most_read[base], graph.bytes(part))

    def is_kept(x: Value) -> bool:
        is_safe = x in weights and x not in exposed and x not in phases.overwritten
        is_table = graph.bytes(x) > max(limit, _LEAST_SHARE * most_read[x])
        return x.is_tensor and not is_safe and not is_table

    return list(filter(is_kept, needed))


def _argument_under(value: Value) -> Value:
    while value.node and (value.node.role == "view" or value.op in ("place", "alias")):
        value = value.node.inputs[0]
    return value


def largest_copy(graph: Graph) -> int:
    """How many bytes a kernel may copy as a snapshot, without showing in the time of a step."""
    written = (x for node in graph.nodes if node.op == "call" for x in node.outputs)
    return max(QUICK_COPY, sum(map(graph.bytes, written)) // 128)
