"""The arguments that a caller needs to run the forward again, and get the same gradients."""

from collections import defaultdict
from collections.abc import Collection

from ...dialects import ops, table
from ...dialects.graph import Value
from ..analysis import aliases, effects
from .phases import Phases

_LEAST_SHARE = 8  # no operation reads one part in so many of a table


def needed_arguments(phases: Phases) -> list[Value]:
    """With other values in the rest, nothing would fail, or draw more or fewer numbers."""
    if not phases.graph.forward_replays:
        return []
    pinned = (n for n in phases.forward if effects.must_run(n) and not effects.is_write(n))
    nodes = phases.graph.needed((), {*phases.wanted, *pinned})
    operands = (value for node in nodes for value in effects.operands_read(node))
    retyped = (n.inputs[0] for n in nodes if isinstance(n, ops.Call) and n.target == table.RETYPE)
    read = set(map(aliases.base, (*phases.gradients, *operands, *retyped)))
    return [value for value in phases.primals if value in read]


def kept_arguments(
    phases: Phases, needed: list[Value], exposed: Collection[Value], largest_copy: int
) -> set[Value]:
    """Those to save. The caller holds on to the other `needed` ones, and sees if they change.

    That is enough for a weight that eager saves as well. It has to do for an embedding, and for a
    large table of which the graph reads little, since a copy would cost more than the graph.
    """
    if not needed:
        return set()
    graph, most_read = phases.graph, defaultdict[Value, int](int)
    weights = {graph.inputs[i] for i in graph.forward_weights}
    for node in phases.forward:
        if node.role in ("compute", "root") or isinstance(node, ops.Call):
            for i, x in enumerate(node.inputs):
                source = aliases.memory_of(x, through_copies=True)
                is_lookup = isinstance(node, ops.Gather) and i == 0
                if not (is_lookup and source in weights):
                    part = node.output if is_lookup else x
                    most_read[source] = max(most_read[source], graph.bytes(part))

    def is_kept(x: Value) -> bool:
        is_safe = x in weights and x not in exposed and x not in phases.overwritten
        is_table = graph.bytes(x) > max(largest_copy, _LEAST_SHARE * most_read[x])
        return x.is_tensor and not is_safe and not is_table

    return set(filter(is_kept, needed))
