"""Horizontal fusion: small loop nests that are independent share one launch."""

from ...dialects import ops
from ...dialects.graph import Graph, Value
from .groups import Group


def launches(graph: Graph, groups: list[Group], stored: set[Value]) -> list[list[Group]]:
    """Light nests wait until something needs one of them, and then all run together."""
    machine, stores = graph.target.machine, graph.all(ops.Store)
    overwritten = {store.argument for store in stores}
    arguments = {*graph.inputs, *(store.value for store in stores)}
    found: list[list[Group]] = []
    waiting: list[Group] = []
    aliases: list[Group] = []  # of waiting results: they cost nothing, so they wait as well
    operands: set[Value] = set()

    def flush() -> None:
        if waiting:
            found.extend([waiting.copy(), *([alias] for alias in aliases)])
        waiting.clear()
        aliases.clear()
        operands.clear()

    for group in groups:
        depends = not group.before.isdisjoint((*waiting, *aliases))
        if depends and isinstance(group.nodes[0], ops.Alias):
            aliases.append(group)
            continue
        own = {*group.sources, *(v for node in group.nodes for v in node.outputs if v in stored)}
        is_small = sum(map(graph.bytes, own - arguments)) <= machine.light_bytes
        is_light = is_small and group.space and not group.has_product
        cannot_join = (
            len(waiting) == machine.most_kernel_nests
            or len(operands | own) > machine.most_kernel_operands
            or any(other.last_wait != group.last_wait for other in waiting)  # or one waits longer
            or own & operands & overwritten  # one cannot write in place what another reads
        )
        if depends or (is_light and cannot_join):
            flush()
        if is_light:
            waiting.append(group)
            operands |= own
        else:
            found.append([group])
    flush()
    return found
