"""The one order of effects, which every pass that moves an operation keeps.

The order of a function's operations is eager's. Besides through their operands, they are bound so:

    effects      Draws, collectives, writes and ordered calls keep their order among themselves.
    errors       What may fail stays between the same two effects. So when it raises, exactly the
                 effects before it have happened.
    overwrites   What reads an argument's old value runs before the argument is overwritten.
    fences       Nothing moves across a call that is not known to be pure.
"""

from collections.abc import Callable, Iterable

from ...dialects import table
from ...dialects.graph import Node, Value
from .layout import under_aliases


def is_fence(node: Node) -> bool:
    """Whether it may read or write any memory, and communicate."""
    return node.op == "call" and node.has_effects and table.is_unknown(node.attrs["target"])


def may_raise(node: Node) -> bool:
    """Whether the caller may get an error from it, and then see what has happened so far."""
    is_ordered = node.attrs.get("effects") == "ordered" and written_place(node) is None
    return node.may_fail or is_ordered or is_fence(node)


def overwritten(node: Node) -> Value | None:
    """The argument whose old elements are gone once the node has run."""
    if node.attrs.get("target") == table.RESIZE_STORAGE:
        argument, size = node.inputs[0], node.attrs["args"][1]
        needed = argument.span * argument.dtype.bytes
        is_too_small = size == 0 or (type(size) is type(needed) is int and size < needed)
        return argument if is_too_small else None
    return node.inputs[0] if node.op == "store" else None


def written_place(node: Node) -> Value | int | None:
    """What a write replaces as a whole: an argument's elements, or the `.data` in some slot."""
    if node.attrs.get("target") == table.ASSIGN_DATA:
        return int(node.attrs["args"][0])
    return node.inputs[0] if node.op == "store" else None


def operands_read(node: Node) -> list[Value]:
    """The operands whose memory it reads. A collective reads its operand until its wait."""
    if node.op == "wait" and (start := node.inputs[0].node):
        return start.inputs[:1]
    if node.op == "alias" or node.attrs.get("target") in (table.RETYPE, table.ASSIGN_DATA):
        return []
    is_write = node.op == "store" or node.attrs.get("target") == table.RESIZE_STORAGE
    return node.inputs[1:] if is_write else node.inputs


def predecessors(
    nodes: Iterable[Node], reads: Callable[[Node], Iterable[Value]] = operands_read
) -> dict[Node, list[Node]]:
    """For each of the nodes, the earlier ones that it must follow, though it takes no result."""
    found: dict[Node, list[Node]] = {}
    last_effect: list[Node] = []
    last_fence: list[Node] = []
    failing: list[Node] = []  # since the last effect
    unfenced: list[Node] = []  # since the last fence
    readers: dict[Value, list[Node]] = {}
    for node in nodes:
        earlier = found[node] = last_fence.copy()
        if node.has_effects and node.op != "wait":  # a wait has only its start to follow
            earlier += last_effect + failing
            last_effect, failing = [node], []
        elif node.may_fail:
            earlier += last_effect
            failing.append(node)
        if argument := overwritten(node):
            earlier += readers.pop(argument, ())
        for value in map(under_aliases, reads(node)):
            if value.node is None:
                readers.setdefault(value, []).append(node)
        if is_fence(node):
            earlier += unfenced
            last_fence, unfenced = [node], []
        elif node.op != "alias":
            unfenced.append(node)
    return found
