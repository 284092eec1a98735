"""Packs small independent kernels into one launch."""

from ...dialects.graph import Graph, Value
from .groups import Group

LIGHT_BYTES = 1 << 19  # temporaries that a kernel may keep alive while it waits for company
MAX_NESTS = 24
MAX_OPERANDS = 160


def pack(graph: Graph, groups: list[Group], stored: set[Value]) -> list[list[Group]]:
    """Light kernels wait until something needs one of them, and then all run together."""
    overwritten = {node.inputs[0] for node in graph.nodes if node.op == "store"}
    arguments = {*graph.inputs, *(node.inputs[1] for node in graph.nodes if node.op == "store")}
    packs: list[list[Group]] = []
    waiting: list[Group] = []
    aliases: list[Group] = []  # of waiting results: they cost nothing, so they wait as well
    operands: set[Value] = set()

    def flush() -> None:
        packs.extend([waiting.copy()] * bool(waiting) + [[alias] for alias in aliases])
        waiting.clear()
        aliases.clear()
        operands.clear()

    for group in groups:
        depends = any(earlier in group.before for earlier in (*waiting, *aliases))
        if depends and group.nodes[0].op == "alias":
            aliases.append(group)
            continue
        own = {*group.sources, *(v for node in group.nodes for v in node.outputs if v in stored)}
        is_light = group.domain and sum(map(graph.bytes, own - arguments)) <= LIGHT_BYTES
        is_full = len(waiting) == MAX_NESTS or len(operands | own) > MAX_OPERANDS
        is_full |= any(other.epoch != group.epoch for other in waiting)  # none waits for longer
        # Nests run side by side, so one cannot write in place what another reads.
        if depends or (is_light and (is_full or own & operands & overwritten)):
            flush()
        if is_light:
            waiting.append(group)
            operands |= own
        else:
            packs.append([group])
    flush()
    return packs
