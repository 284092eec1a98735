"""The one order of effects, which every pass that moves an operation keeps.

                                        must follow     because
    0   %y = elementwise %x
    1   %r = draw
    2   %g = gather ... {may_fail}      1               errors
    3   store %x, %r                    1, 2 and 0      effects, errors and overwrites
    4   call "custom.op" {effects}      all             fences

The order of a function's operations is eager's. Besides through their operands, they are bound so:

    effects      Draws, collectives, writes and ordered calls keep their order among themselves.
    errors       What may fail stays between the same two effects. So when it raises, exactly the
                 effects before it have happened.
    overwrites   What reads an argument's old value runs before the argument is overwritten.
    fences       Nothing moves across a *fence*, which is a call that is not known to be pure.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

from ...dialects import ops, table, torch_ir
from ...dialects.graph import Graph, Node, Value
from . import aliases


def is_fence(op: torch_ir.Op) -> bool:
    """For an operator of the `torch` dialect, what `Node.is_fence` will say of its call."""
    return op.effects is not None and table.is_unknown(op.name)


def must_run(node: Node) -> bool:
    """Whether it runs even if nothing uses its results."""
    return node.has_effects or node.may_fail


def may_raise(node: Node) -> bool:
    """Whether the caller may get an error from it, and then see what has happened so far."""
    is_ordered = isinstance(node, ops.Call) and node.effects == "ordered" and not is_write(node)
    return node.may_fail or is_ordered or node.is_fence


def written_place(node: Node) -> Value | int | None:
    """What a write replaces as a whole: an argument's elements, or the `.data` in some slot."""
    if isinstance(node, ops.Call) and node.target == table.ASSIGN_DATA:
        return int(node.args[0])
    return node.argument if isinstance(node, ops.Store) else None


def is_write(node: Node) -> bool:
    return written_place(node) is not None


def overwritten(node: Node) -> Value | None:
    """The argument whose old elements are gone once the node has run."""
    if isinstance(node, ops.Call) and node.target == table.RESIZE_STORAGE:
        argument, size = node.inputs[0], node.args[1]
        needed = argument.span * argument.dtype.bytes
        is_too_small = size == 0 or (type(size) is type(needed) is int and size < needed)
        return argument if is_too_small else None
    return node.argument if isinstance(node, ops.Store) else None


def operands_read(node: Node) -> list[Value]:
    """The operands whose elements it reads. A collective reads its operand until its wait."""
    target = node.target if isinstance(node, ops.Call) else None
    if isinstance(node, ops.Wait):
        return [node.start.input]
    if isinstance(node, ops.Alias) or target in (table.RETYPE, table.ASSIGN_DATA):
        return []
    if isinstance(node, ops.Store) or target == table.RESIZE_STORAGE:
        return node.inputs[1:]
    return node.inputs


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
        if node.has_effects and not isinstance(node, ops.Wait):  # which has only a start to follow
            earlier += last_effect + failing
            last_effect, failing = [node], []
        elif node.may_fail:
            earlier += last_effect
            failing.append(node)
        if argument := overwritten(node):
            earlier += readers.pop(argument, ())
        for value in map(aliases.base, reads(node)):
            if value.node is None:
                readers.setdefault(value, []).append(node)
        if node.is_fence:
            earlier += unfenced
            last_fence, unfenced = [node], []
        elif not isinstance(node, ops.Alias):
            unfenced.append(node)
    return found


def predecessors_for_buckets(
    nodes: Sequence[Node], keeps_errors: bool = True
) -> dict[Node, list[Node]]:
    """The same order, with the slack that a collective needs to wait for the rest of its bucket.

    Only a fence binds a collective. A write may wait for one, so it holds back only writes and
    fences; the other effects still keep their order. Unless it `keeps_errors`, the same goes for
    what may fail.
    """
    local = [node for node in nodes if must_run(node) and not isinstance(node, ops.Collective)]
    holding = {x for x in local if not is_write(x) and (keeps_errors or x.has_effects)}
    found = {
        node: [other for other in earlier if node.is_fence or other in holding]
        for node, earlier in predecessors(local).items()
    }
    for node, earlier in predecessors(x for x in local if is_write(x) or x.may_fail).items():
        if is_write(node):
            found[node] += earlier
    others = [node for node in local if node.has_effects and not is_write(node)]
    for first, second in itertools.pairwise(others):
        found[second].append(first)
    communicating = (node for node in nodes if node.is_fence or isinstance(node, ops.Collective))
    for node, earlier in predecessors(communicating).items():
        found.setdefault(node, []).extend(x for x in earlier if x.is_fence or node.is_fence)
    return found


def store_windows(graph: Graph) -> dict[Node, tuple[int, int]]:
    """For each store, between which steps its value may lie in its argument and not be noticed.

    That is after the last step before it that may raise, and until the argument changes again.
    """
    windows: dict[Node, tuple[int, int]] = {}
    latest: dict[Value, Node] = {}  # the last store to each argument
    opens = -1
    for step, node in enumerate(graph.nodes):
        if (argument := overwritten(node)) and (earlier := latest.pop(argument, None)):
            windows[earlier] = windows[earlier][0], step
        if isinstance(node, ops.Store):
            latest[node.argument] = node
            windows[node] = opens, len(graph.nodes)
        elif may_raise(node):
            opens = step
    return windows
