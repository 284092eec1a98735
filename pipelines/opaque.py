"""Finds the results of ATen calls that only ATen reads, such as a workspace for a backward.

What tracing says of these is often untrue: the real operator chooses their presence, type and size
by the path that it takes. They are *opaque*, and are passed on as they come.
"""

from collections.abc import Mapping

from ..dialects import ops, sizes, table
from ..dialects.graph import Graph, Node, Value


def values(hosts: Mapping[str, Graph]) -> set[Value]:
    """The opaque values of all the host functions, with the backward's for those that are saved."""
    found: set[Value] = set()
    for graph in hosts.values():
        results = {x for node in graph.nodes if _is_aten(node) for x in node.outputs if x.is_tensor}
        found |= results - _inspected(graph)
    if "backward" not in hosts:
        return found
    forward, backward = hosts["forward"], hosts["backward"]
    saved = [x for x in forward.saved if x.is_tensor]
    pairs = list(zip(saved, (x for x in backward.inputs if x.is_tensor), strict=False))
    inspected = _inspected(backward)
    pairs = [(x, given) for x, given in pairs if x in found and given not in inspected]
    found -= set(saved)
    doubtful = {given for _, given in pairs}
    known = {n for x in backward.inputs if x not in doubtful for n in (x.expr, *_geometry(x))}
    for x, given in pairs:  # the backward must not learn a size from one
        if saved.count(x) == 1 and all(n in known for n in _geometry(given) if sizes.as_symbol(n)):
            found |= {x, given}
    return found


def _geometry(value: Value) -> tuple[sizes.Size, ...]:
    return (*value.shape, *value.strides) if value.is_tensor else ()


def _is_aten(node: Node) -> bool:
    """Whether it is a call that minds the types and strides of its operands itself."""
    if not isinstance(node, ops.Call) or node.writes:
        return False
    target = node.target
    reads_memory = target == table.RETYPE or "as_strided" in target
    is_planned = node.is_library and "scaled_dot_product" not in target  # it may be given an `out`
    return target.startswith("aten.") and not reads_memory and not is_planned


def _inspected(graph: Graph) -> set[Value]:
    """The values that must be as they were traced."""
    readers = (node for node in graph.nodes if not (isinstance(node, ops.Free) or _is_aten(node)))
    returned = graph.outputs[: len(graph.outputs) - len(graph.saved)]
    return {*returned, *(x for node in readers for x in node.inputs)}
